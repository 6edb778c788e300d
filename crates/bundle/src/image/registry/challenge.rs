//! Parses `WWW-Authenticate`, in which a registry says how to log in.

use std::collections::HashMap;

#[derive(Debug, PartialEq, Eq)]
pub enum Challenge {
    Basic,
    /// A token must be fetched from the URL in `realm`.
    Bearer {
        realm: String,
        service: Option<String>,
    },
}

impl Challenge {
    pub fn parse(header: &str) -> Option<Self> {
        let header = header.trim();
        let (scheme, rest) = header.split_once(' ').unwrap_or((header, ""));
        if scheme.eq_ignore_ascii_case("basic") {
            return Some(Self::Basic);
        }
        if !scheme.eq_ignore_ascii_case("bearer") {
            return None;
        }
        let mut parameters = parameters(rest);
        Some(Self::Bearer {
            realm: parameters.remove("realm")?,
            service: parameters.remove("service"),
        })
    }
}

fn parameters(mut text: &str) -> HashMap<String, String> {
    let mut parameters = HashMap::new();
    while let Some((key, rest)) = text.split_once('=') {
        let mut characters = rest.trim_start().chars();
        let mut value = String::new();
        let mut is_quoted = false;
        while let Some(character) = characters.next() {
            match character {
                '"' => is_quoted = !is_quoted,
                '\\' if is_quoted => value.extend(characters.next()),
                ',' if !is_quoted => break,
                _ => value.push(character),
            }
        }
        parameters
            .entry(key.trim().to_ascii_lowercase())
            .or_insert(value);
        text = characters.as_str();
    }
    parameters
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quoted_values_may_have_commas_and_quotes() {
        let header =
            r#"bearer scope="repository:a:pull,push", Realm="https://h/t?a=b",service="x\"y""#;
        let expected = Challenge::Bearer {
            realm: "https://h/t?a=b".into(),
            service: Some("x\"y".into()),
        };
        assert_eq!(Challenge::parse(header), Some(expected));
        assert_eq!(Challenge::parse("Basic realm=x"), Some(Challenge::Basic));
        assert_eq!(Challenge::parse("Bearer service=x"), None);
        assert_eq!(Challenge::parse("Negotiate"), None);
    }
}
