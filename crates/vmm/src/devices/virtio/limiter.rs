//! Enforces a [`RateLimit`].

use std::time::{Duration, Instant};

use crate::config::{RateLimit, TokenBucket};

/// Keeps the clock's arithmetic in range. Whoever has waited this long just asks again.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct Limiter {
    bytes: Option<Bucket>,
    operations: Option<Bucket>,
}

/// It counts in the time that tokens take to come back, so that no fraction of one is lost.
struct Bucket {
    settings: TokenBucket,
    started: Instant,
    /// In nanoseconds since `started`.
    full_at: u128,
}

impl Limiter {
    pub fn new(limit: RateLimit) -> Self {
        let mut limiter = Self::default();
        limiter.update(limit);
        limiter
    }

    /// Replaces each bucket that `limit` has with a full one, and leaves the other as it is.
    pub fn update(&mut self, limit: RateLimit) {
        for (bucket, settings) in [
            (&mut self.bytes, limit.bytes),
            (&mut self.operations, limit.operations),
        ] {
            if let Some(settings) = settings {
                *bucket = Bucket::new(settings);
            }
        }
    }

    /// Pays for one operation of this many bytes, or pays nothing and says when to ask again.
    pub fn admit(&mut self, bytes: u64) -> Result<(), Instant> {
        if self.bytes.is_none() && self.operations.is_none() {
            return Ok(());
        }
        self.admit_at(bytes, Instant::now())
    }

    fn admit_at(&mut self, bytes: u64, now: Instant) -> Result<(), Instant> {
        let mut charges = [
            self.bytes.as_mut().map(|bucket| (bucket, bytes)),
            self.operations.as_mut().map(|bucket| (bucket, 1)),
        ];
        let waits = charges
            .iter()
            .flatten()
            .map(|(bucket, tokens)| bucket.wait(*tokens, now));
        if let Some(wait @ 1..) = waits.max() {
            return Err(now + Duration::from_nanos_u128(wait.min(LONGEST_WAIT.as_nanos())));
        }
        for (bucket, tokens) in charges.iter_mut().flatten() {
            bucket.pay(*tokens, now);
        }
        Ok(())
    }
}

impl Bucket {
    fn new(settings: TokenBucket) -> Option<Self> {
        (settings.size > 0 && !settings.refill_time.is_zero()).then(|| Self {
            settings,
            started: Instant::now(),
            full_at: 0,
        })
    }

    fn cost(&self, tokens: u64) -> u128 {
        let tokens = u128::from(tokens.saturating_sub(self.settings.one_time_burst));
        tokens
            .checked_mul(self.settings.refill_time.as_nanos())
            .map_or(u128::MAX, |time| time.div_ceil(self.settings.size.into()))
    }

    /// In nanoseconds.
    fn wait(&self, tokens: u64, now: Instant) -> u128 {
        let spare = self
            .settings
            .refill_time
            .as_nanos()
            .saturating_sub(self.cost(tokens));
        self.full_at
            .saturating_sub(spare)
            .saturating_sub((now - self.started).as_nanos())
    }

    fn pay(&mut self, tokens: u64, now: Instant) {
        let now = (now - self.started).as_nanos();
        self.full_at = self.full_at.max(now).saturating_add(self.cost(tokens));
        self.settings.one_time_burst = self.settings.one_time_burst.saturating_sub(tokens);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn limit(bytes: Option<u64>, operations: Option<u64>) -> RateLimit {
        let per_second = |size| TokenBucket::new(size, SECOND);
        RateLimit {
            bytes: bytes.map(per_second),
            operations: operations.map(per_second),
        }
    }

    #[test]
    fn the_burst_is_spent_first_and_only_the_bucket_refills() {
        let mut limit = limit(Some(100), None);
        limit.bytes.as_mut().unwrap().one_time_burst = 250;
        let mut limiter = Limiter::new(limit);
        let start = Instant::now();
        let mut admitted = |now| (0..).find(|_| limiter.admit_at(10, now).is_err());
        assert_eq!(admitted(start), Some(35));
        assert_eq!(admitted(start + SECOND / 2), Some(5));
        assert_eq!(admitted(start + 60 * SECOND), Some(10));
    }

    #[test]
    fn a_request_larger_than_the_bucket_passes_and_leaves_a_debt() {
        let mut limiter = Limiter::new(limit(Some(100), None));
        let start = Instant::now();
        assert_eq!(limiter.admit_at(350, start), Ok(()));
        assert_eq!(limiter.admit_at(50, start), Err(start + 3 * SECOND));
    }

    #[test]
    fn a_refusal_by_one_bucket_costs_nothing_in_the_other() {
        let mut limiter = Limiter::new(limit(Some(100), Some(2)));
        let start = Instant::now();
        assert_eq!(limiter.admit_at(60, start), Ok(()));
        assert!(limiter.admit_at(60, start).is_err());
        assert_eq!(limiter.admit_at(40, start), Ok(()));
    }

    #[test]
    fn an_update_keeps_an_absent_bucket_and_lifts_a_zero_one() {
        let mut limiter = Limiter::new(limit(Some(100), Some(1)));
        let start = Instant::now();
        assert_eq!(limiter.admit_at(100, start), Ok(()));
        limiter.update(limit(Some(0), None));
        assert_eq!(limiter.admit_at(500, start), Err(start + SECOND));
        limiter.update(limit(None, Some(0)));
        assert_eq!(limiter.admit_at(500, start), Ok(()));
    }

    #[test]
    fn a_greedy_client_gets_the_rate_and_no_more() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let rate = random.u64(1000..1 << 30);
            let mut limiter = Limiter::new(limit(Some(rate), None));
            let start = Instant::now();
            let mut now = start;
            let mut total = 0;
            while now < start + 10 * SECOND {
                let bytes = random.u64(1..rate / 10);
                if let Err(later) = limiter.admit_at(bytes, now) {
                    now = later;
                    assert_eq!(limiter.admit_at(bytes, now), Ok(()), "seed {seed}");
                }
                total += bytes;
            }
            let allowed = rate as f64 * (now - start + SECOND).as_secs_f64();
            assert!(
                (0.999..1.000_001).contains(&(total as f64 / allowed)),
                "seed {seed}"
            );
        }
    }

    #[test]
    fn extreme_settings_do_not_overflow() {
        for (size, time) in [(1, Duration::MAX), (u64::MAX, Duration::MAX), (1, SECOND)] {
            let mut limiter = Limiter::new(RateLimit {
                bytes: Some(TokenBucket::new(size, time)),
                operations: None,
            });
            assert_eq!(limiter.admit(u64::MAX), Ok(()));
            assert!(limiter.admit(u64::MAX).is_err());
        }
    }
}
