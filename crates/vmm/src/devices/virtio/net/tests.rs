use std::time::Duration;

use virtio_bindings::virtio_mmio::*;

use super::exercise::{MERGES, RX, Rig, TX, exercise, frame};
use super::frame::{FRAMES_PER_TURN, MAX_FRAME};
use super::*;
use crate::TokenBucket;
use crate::devices::virtio::driver::{BUFFERS, Script, for_each_seed};

const SEGMENTS: u64 = 1 << VIRTIO_NET_F_GUEST_CSUM | 1 << VIRTIO_NET_F_GUEST_TSO4;

impl Rig {
    fn lend_many(&mut self, count: usize, length: usize) {
        (0..count).for_each(|_| self.lend(length, &mut Script(&[])));
    }
}

#[test]
fn lawful_frames_arrive_whole_whatever_the_driver_does() {
    for_each_seed(100, exercise);
}

#[test]
fn the_guest_is_told_its_address_and_mtu() {
    let rig = Rig::new(0, |interface| {
        interface.mac = Some([2, 3, 4, 5, 6, 7].into());
        interface.mtu = Some(0x2328);
    });
    let mut config = [0; 12];
    rig.driver.transport.read(VIRTIO_MMIO_CONFIG, &mut config);
    assert_eq!(config, [2, 3, 4, 5, 6, 7, 0, 0, 0, 0, 0x28, 0x23]);
    let both = 1 << VIRTIO_NET_F_MAC | 1 << VIRTIO_NET_F_MTU;
    let offered = |rig: Rig| rig.driver.get(VIRTIO_MMIO_DEVICE_FEATURES) & both;
    assert_eq!((offered(rig), offered(Rig::new(0, |_| ()))), (both, 0));
}

#[test]
fn the_tap_gets_only_the_offloads_that_the_driver_can_use() {
    assert_eq!(tap::offloads(SEGMENTS), libc::TUN_F_CSUM | libc::TUN_F_TSO4);
    assert_eq!(tap::offloads(FEATURES & !(1 << VIRTIO_NET_F_GUEST_CSUM)), 0);
}

#[test]
fn a_frame_stays_in_the_tap_until_there_is_room_for_the_longest() {
    let mut rig = Rig::new(MERGES | SEGMENTS, |_| ());
    rig.wire.send(&frame(MAX_FRAME, 0)).unwrap();
    rig.lend_many(42, 1536);
    rig.driver.settle();
    assert!(rig.received().is_empty());
    rig.lend_many(1, 1536);
    // The guest's notification is all that it hears.
    rig.driver.core.process(false);
    assert!(rig.received() == [frame(MAX_FRAME, 0)]);
}

#[test]
fn a_flood_one_way_leaves_the_other_its_turn() {
    let mut rig = Rig::new(0, |_| ());
    (0..200).for_each(|_| rig.transmit(&frame(60, 0), &mut Script(&[])));
    rig.lend_many(1, 1536);
    rig.wire.send(&frame(60, 1)).unwrap();
    assert_eq!(rig.driver.core.process(true), Next::Now);
    assert_eq!(rig.driver.used(TX).len(), FRAMES_PER_TURN);
    assert_eq!(rig.received(), [frame(60, 1)]);
}

#[test]
fn buffers_that_are_offered_again_and_again_do_not_pile_up() {
    let mut rig = Rig::new(MERGES | SEGMENTS, |_| ());
    for _ in 0..3 {
        assert!(!rig.driver.needs_reset());
        rig.driver.offer(RX, &[(BUFFERS, 1, true); 100]);
        rig.driver.settle();
    }
    assert!(rig.driver.needs_reset());
}

#[test]
fn a_dead_tap_loses_frames_and_holds_up_nothing() {
    let mut rig = Rig::new(0, |_| ());
    rig.wire.shutdown(std::net::Shutdown::Read).unwrap();
    rig.transmit(&frame(60, 0), &mut Script(&[]));
    assert_eq!(
        (rig.driver.settle(), rig.driver.used(TX).len()),
        (Next::Idle, 1)
    );
    let traffic = rig.driver.core.inspect(Net::statistics).transmitted;
    assert_eq!((traffic.packets, traffic.host_errors), (0, 1));
}

#[test]
fn frames_over_a_limit_wait_until_it_is_lifted() {
    let frames = |size| RateLimit {
        bytes: None,
        operations: Some(TokenBucket::new(size, Duration::from_secs(3600))),
    };
    let mut rig = Rig::new(MERGES, |interface| {
        (interface.receive_limit, interface.transmit_limit) = (frames(1), frames(2));
    });
    rig.lend_many(8, 1536);
    for first in 0..4 {
        rig.transmit(&frame(60, 0), &mut Script(&[]));
        rig.wire.send(&frame(60, first)).unwrap();
    }
    assert!(matches!(rig.driver.settle(), Next::At(_)));
    assert_eq!((rig.received().len(), rig.on_wire().len()), (1, 2));
    rig.driver
        .core
        .update(|net| net.update_limits(frames(0), frames(0)));
    assert_eq!(rig.driver.core.process(false), Next::Idle);
    assert_eq!(rig.received(), [1, 2, 3].map(|first| frame(60, first)));
    assert_eq!(rig.on_wire().len(), 2);
}
