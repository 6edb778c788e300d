//! What must hold of the parsers for any input. The property tests and the fuzzers both check it.

#![allow(clippy::unwrap_used, reason = "a panic is how these report")]

use serde_json::Value;

use crate::http::{self, Decoder, Event};
use crate::{Call, ConfigFile, Fault, Method, Reply, Request, Settings};

const MAX_BODY_SIZE: usize = 1024;

pub fn request(method: Method, path: &str, body: &[u8]) -> Request {
    Request {
        method,
        path: path.into(),
        body: body.into(),
        is_last: false,
    }
}

/// A connection's bytes mean the same however they are cut, and every reply is well formed.
/// Returns what they set.
pub fn connection(input: &[u8]) -> Settings {
    let (events, fault) = decode(input, input.len().max(1));
    // Short pieces of a long head would spend the fuzzer's time on parsing it again and again.
    let piece = 1 + input.len() / 64 + input.len() % 7;
    let (in_pieces, fault_in_pieces) = decode(input, piece);
    assert_eq!((&events, &fault), (&in_pieces, &fault_in_pieces));

    let mut settings = Settings::default();
    for event in events {
        if let Event::Request(request) = event {
            assert!(request.body.len() <= MAX_BODY_SIZE);
            check_reply(answer(&request, &mut settings));
        }
    }
    fault.into_iter().for_each(|fault| check_reply(Err(fault)));
    check_round_trip(&settings);
    settings
}

/// A file is refused with a line that it has, or it loads as what `GET /vm/config` gives back.
pub fn config_file(input: &[u8]) -> Option<Settings> {
    let lines = 1..=1 + input.iter().filter(|&&byte| byte == b'\n').count();
    let check_line = |fault: Fault| assert!(lines.contains(&fault.line.unwrap_or(1)), "{fault}");
    let file = ConfigFile::parse(input).map_err(check_line).ok()?;
    file.warnings();
    for (key, _) in file.settings.iter().take(4) {
        check_line(file.locate(Fault::new("").at(key)));
    }
    let settings = settings_of(file);
    check_round_trip(&settings);
    Some(settings)
}

pub(crate) fn decode(input: &[u8], piece: usize) -> (Vec<Event>, Option<Fault>) {
    let mut decoder = Decoder::new(MAX_BODY_SIZE);
    let mut events = Vec::new();
    for bytes in input.chunks(piece) {
        decoder.push(bytes);
        while let Some(next) = decoder.next().transpose() {
            match next {
                Ok(event) => events.push(event),
                Err(fault) => return (events, Some(fault)),
            }
        }
    }
    (events, None)
}

pub(crate) fn settings_of(file: ConfigFile) -> Settings {
    let mut settings = Settings::default();
    for (_, setting) in file.settings {
        settings.record(setting);
    }
    settings
}

fn answer(request: &Request, settings: &mut Settings) -> Reply {
    if let Call::Set(setting) = Call::parse(request)? {
        settings.record(setting);
    }
    Ok(None)
}

/// Nothing that a client sent gets into the head, or out of its JSON string.
fn check_reply(reply: Reply) {
    let message = reply.as_ref().err().map(Fault::to_string);
    let bytes = http::encode(reply, false);
    let mut headers = [httparse::EMPTY_HEADER; 4];
    let mut head = httparse::Response::new(&mut headers);
    let body = &bytes[head.parse(&bytes).unwrap().unwrap()..];
    let Some(message) = message else {
        return assert_eq!((head.code, body), (Some(204), &[][..]));
    };
    assert_eq!(head.code, Some(400));
    assert_eq!(head.headers[3].value, body.len().to_string().as_bytes());
    let body: Value = serde_json::from_slice(body).unwrap();
    assert_eq!(body["fault_message"], message);
}

fn check_round_trip(settings: &Settings) {
    // The machine refuses several roots, whose order is not kept.
    if settings
        .drives
        .iter()
        .skip(1)
        .all(|drive| !drive.is_root_device)
    {
        let file = ConfigFile::parse(&serde_json::to_vec(settings).unwrap()).unwrap();
        assert_eq!(&settings_of(file), settings);
    }
}
