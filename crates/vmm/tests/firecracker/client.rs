//! The least that can be a client of the API.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use serde_json::Value;

/// Sends `request`, which is a method, a path and perhaps a body. Returns the status and the body.
pub fn send(socket: &Path, request: &str) -> (u16, Value) {
    let mut parts = request.splitn(3, ' ');
    let [method, path, body] = [(); 3].map(|()| parts.next().unwrap_or_default());
    let length = body.len();
    let message = format!("{method} {path} HTTP/1.0\r\nContent-Length: {length}\r\n\r\n{body}");
    let mut stream = UnixStream::connect(socket).unwrap();
    let mut reply = String::new();
    stream.write_all(message.as_bytes()).unwrap();
    stream.read_to_string(&mut reply).unwrap();
    let (head, body) = reply.split_once("\r\n\r\n").expect(request);
    (
        head[9..12].parse().unwrap(),
        body.parse().unwrap_or_default(),
    )
}

/// Plays lines of `REQUEST => STATUS WORDS`, where the reply's body must have the words.
pub fn play(socket: &Path, script: &str) {
    for line in script
        .lines()
        .map(str::trim)
        .filter(|line| !line.is_empty())
    {
        let (request, expected) = line.split_once(" => ").unwrap();
        let (status, body) = send(socket, request);
        let text = match status {
            400 => body["fault_message"].as_str().unwrap().into(),
            _ => body.to_string(),
        };
        let (expected, words) = expected.split_at(3);
        assert!(
            expected.parse() == Ok(status) && text.contains(words.trim()),
            "{line}\ngave {status} {text}"
        );
    }
}
