//! Seeded tests of what holds for all requests and config files.

use fastrand::Rng;
use serde_json::{Value, json};

use crate::fuzzing::{self, decode, request, settings_of};
use crate::http::{Event, MAX_HEAD_SIZE};
use crate::json::MAX_DEPTH;
use crate::{Call, ConfigFile, Fault, Method, Request, Settings};

const SAMPLE: &str = include_str!("../samples/config.json");

fn seeds(count: u64) -> impl Iterator<Item = Rng> {
    (0..count).map(Rng::with_seed)
}

fn load(bytes: impl AsRef<[u8]>) -> Result<Settings, Fault> {
    ConfigFile::parse(bytes.as_ref()).map(settings_of)
}

/// The requests that say what the sample does.
fn sample_requests() -> Vec<Request> {
    let put = |path: String, body: &Value| request(Method::Put, &path, body.to_string().as_bytes());
    let mut requests = Vec::new();
    for (key, value) in SAMPLE.parse::<Value>().unwrap().as_object().unwrap() {
        requests.extend(value.is_object().then(|| put(format!("/{key}"), value)));
        for device in value.as_array().into_iter().flatten() {
            let id = device["drive_id"].as_str().or(device["iface_id"].as_str());
            requests.push(put(format!("/{key}/{}", id.unwrap()), device));
        }
    }
    requests
}

/// The request as some client might serialize it.
fn serialize(request: &Request, rng: &mut Rng) -> Vec<u8> {
    let name = rng.choice(["Content-Length: ", "content-length:", "CONTENT-LENGTH:\t"]);
    let mut headers = vec![format!("{}{}", name.unwrap(), request.body.len())];
    let others = ["Host: localhost", "Accept: */*", "Connection: keep-alive"];
    headers.extend(others.into_iter().filter(|_| rng.bool()).map(String::from));
    rng.shuffle(&mut headers);
    let host = rng.choice(["", "http://localhost"]).unwrap();
    let method = request.method;
    let path = &request.path;
    let headers = headers.join("\r\n");
    let head = format!("{method} {host}{path} HTTP/1.1\r\n{headers}\r\n\r\n");
    [head.as_bytes(), &request.body].concat()
}

fn damage(mut bytes: Vec<u8>, rng: &mut Rng) -> Vec<u8> {
    const WORDS: [&[u8]; 8] = [
        b"null", b"-1", b"1e999", b"\r\n", b"[", b"}", b"\"", b"\\u0000",
    ];
    for _ in 0..rng.usize(1..4) {
        let [start, other] = [(); 2].map(|()| rng.usize(..=bytes.len()));
        let end = bytes.len().min(start + rng.usize(..12));
        let new = match rng.u8(..4) {
            0 => Vec::new(),
            1 => vec![rng.u8(..)],
            2 => rng.choice(WORDS).unwrap().into(),
            _ => Vec::from_iter(bytes[other..].iter().take(rng.usize(..40)).copied()),
        };
        bytes.splice(start..end, new);
    }
    bytes
}

#[test]
fn requests_in_any_order_spelling_and_pieces_say_what_the_file_does() {
    for mut rng in seeds(200) {
        let mut requests = sample_requests();
        rng.shuffle(&mut requests);
        let stream = Vec::from_iter(
            requests
                .iter()
                .flat_map(|request| serialize(request, &mut rng)),
        );
        let (events, fault) = decode(&stream, rng.usize(1..300));
        let expected = Vec::from_iter(requests.iter().cloned().map(Event::Request));
        assert_eq!((events, fault), (expected, None));

        let mut settings = Settings::default();
        for request in requests {
            match Call::parse(&request) {
                Ok(Call::Set(setting)) => settings.record(setting),
                other => panic!("{request}: {other:?}"),
            }
        }
        assert_eq!(Ok(settings), load(SAMPLE));
    }
}

#[test]
fn damaged_requests_and_files_are_parsed_or_refused() {
    let requests = sample_requests();
    for mut rng in seeds(3000) {
        let mut request = rng.choice(&requests).unwrap().clone();
        let whole = serialize(&request, &mut rng);
        request.body = damage(request.body, &mut rng);
        let stream = [serialize(&request, &mut rng), damage(whole, &mut rng)];
        fuzzing::connection(&stream.concat());
        fuzzing::config_file(&damage(SAMPLE.into(), &mut rng));
    }
}

#[test]
fn a_file_saved_on_windows_loads_the_same() {
    let expected = load(SAMPLE).unwrap();
    assert_eq!(expected.drives[0].drive_id, "rootfs");
    let text = format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n"));
    for order in [u16::to_le_bytes, u16::to_be_bytes] {
        let utf16 = Vec::from_iter(text.encode_utf16().flat_map(order));
        assert_eq!(load(utf16).as_ref(), Ok(&expected));
    }
    assert_eq!(load(text), Ok(expected));

    let latin1 = Vec::from_iter(SAMPLE.chars().map(|c| u8::try_from(c).unwrap()));
    let unmarked_utf16 = b"{\0}\0";
    let utf32 = b"\xff\xfe\0\0{\0\0\0}\0\0\0";
    for (bytes, line) in [
        (&*latin1, Some(17)),
        (unmarked_utf16, Some(1)),
        (utf32, None),
    ] {
        let fault = load(bytes).unwrap_err();
        assert!(
            fault.to_string().ends_with("save it as UTF-8") && fault.line == line,
            "{fault}"
        );
    }
}

#[test]
fn each_wrong_value_is_answered_with_its_key_and_line() {
    let lines = Vec::from_iter(SAMPLE.lines());
    let file = ConfigFile::parse(SAMPLE.as_bytes()).unwrap();
    let mut tried = 0;
    for (index, line) in lines.iter().enumerate() {
        let Some((name, value)) = line.split_once(": ") else {
            continue;
        };
        if value.ends_with(['{', '[']) {
            continue;
        }
        for (wrong, ending) in [("-0.5", "\n"), ("-0.5", "\r\n"), ("'x'", "\r\n")] {
            let comma = if value.ends_with(',') { "," } else { "" };
            let mut lines = lines.clone();
            let changed = format!("{name}: {wrong}{comma}");
            lines[index] = &changed;
            let fault = load(lines.join(ending)).unwrap_err();
            assert!(
                fault.key.ends_with(name.trim().trim_matches('"')),
                "{fault}"
            );
            assert_eq!(fault.line, Some(index + 1), "{fault}");
            let blames_syntax = fault.to_string().contains("not valid JSON");
            assert_eq!(blames_syntax, wrong == "'x'", "{fault}");
            // A value that parses, and that the machine refuses, is found by its key.
            assert_eq!(file.locate(fault).line, Some(index + 1));
            tried += 1;
        }
    }
    assert!(tried > 100);
}

#[test]
fn wrong_keys_and_punctuation_are_placed_too() {
    for (right, wrong, start) in [
        (
            "\"smt\"",
            "\"ht\"",
            "machine-config.ht (line 10): unknown field `ht`",
        ),
        (
            "\"guest_cid\": 3,",
            "",
            "vsock (line 47): missing field `guest_cid`",
        ),
        (
            "1500",
            "1500,",
            "network-interfaces[0] (line 42): not valid JSON",
        ),
        (
            "\"pmem\": []",
            "\"pmem\": [{}]",
            "pmem (line 63): tallyvm does not support pmem",
        ),
        (SAMPLE, "", "line 1: not valid JSON"),
    ] {
        let message = load(SAMPLE.replace(right, wrong)).unwrap_err().to_string();
        assert!(message.starts_with(start), "{message}");
    }
}

#[test]
fn what_firecracker_ignores_in_a_file_is_warned_of() {
    let warnings = |text: &str| ConfigFile::parse(text.as_bytes()).unwrap().warnings();
    assert_eq!(warnings(SAMPLE), [""; 0]);
    assert_eq!(
        warnings(&SAMPLE.replace("machine-", "machine_")),
        [r#"ignoring the unknown keys ["machine_config"]"#]
    );
    let drive = r#""drives": [{"drive_id": "rootfs", "is_root_device": false},"#;
    assert_eq!(
        warnings(&SAMPLE.replace(r#""drives": ["#, drive)),
        [r#"ignoring all but the last device with each of the IDs {"rootfs"}"#]
    );
}

/// The guest names its devices in this order.
#[test]
fn a_device_that_is_put_again_goes_where_firecracker_puts_it() {
    let mut settings = Settings::default();
    let mut put = |path: String, body: Value| {
        let request = request(Method::Put, &path, body.to_string().as_bytes());
        let Ok(Call::Set(setting)) = Call::parse(&request) else {
            panic!("{body}");
        };
        settings.record(setting);
    };
    for (id, is_root) in [("a", false), ("b", false), ("c", false), ("c", true)] {
        let drive = json!({"drive_id": id, "is_root_device": is_root});
        put(format!("/drives/{id}"), drive);
    }
    for id in ["a", "b", "c", "a"] {
        let interface = json!({"iface_id": id, "host_dev_name": id});
        put(format!("/network-interfaces/{id}"), interface);
    }
    let drives = settings.drives.iter().map(|it| &*it.drive_id);
    let interfaces = settings.network_interfaces.iter().map(|it| &*it.iface_id);
    assert_eq!(String::from_iter(drives.chain(interfaces)), "cbacba");
}

#[test]
fn limits_hold_to_the_byte_and_the_level() {
    let nested = |depth| {
        let value = "[".repeat(depth) + r#""\"[[""# + &"]".repeat(depth);
        load(SAMPLE.replacen('{', &format!("{{\"other\": {value},"), 1))
    };
    nested(MAX_DEPTH - 1).unwrap();
    assert!(
        nested(MAX_DEPTH)
            .unwrap_err()
            .to_string()
            .contains("32 deep")
    );

    let head = |size: usize| {
        let head = format!("GET / HTTP/1.1\r\nA: {}\r\n\r\n", "a".repeat(size - 23));
        decode(head.as_bytes(), 1000).1
    };
    assert_eq!(head(MAX_HEAD_SIZE), None);
    assert!(head(MAX_HEAD_SIZE + 1).is_some());

    let endless = ConfigFile::read("/dev/zero".as_ref()).unwrap_err();
    assert!(endless.to_string().contains("1048576 bytes at most"));
}

#[test]
fn a_length_that_could_be_read_two_ways_is_refused() {
    for headers in [
        "Content-Length: +2",
        "Content-Length: 2, 3",
        "Content-Length: 2\r\nContent-Length: 0",
        "Content-Length:",
        "Content-Length: 18446744073709551618",
        "Content-Length: 2\r\nTransfer-Encoding: chunked",
    ] {
        let stream = format!("PUT /entropy HTTP/1.1\r\n{headers}\r\n\r\n{{}}");
        let (events, fault) = decode(stream.as_bytes(), 1000);
        assert!(events.is_empty() && fault.is_some(), "{headers}");
    }
}
