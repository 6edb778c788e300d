//! A small HTTP server on loopback, which answers as a test tells it to.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

/// Serves until the process ends, and returns its address. `answer` gets each request's text.
pub fn serve(answer: impl Fn(&str, &mut TcpStream) + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    thread::spawn(move || {
        for stream in listener.incoming() {
            let mut stream = stream.unwrap();
            if let Some(request) = read_request(&stream) {
                answer(&request, &mut stream);
            }
        }
    });
    address
}

fn read_request(stream: &TcpStream) -> Option<String> {
    let mut input = BufReader::new(stream);
    // This hangs up on a TLS handshake.
    input
        .fill_buf()
        .ok()?
        .first()
        .filter(|byte| byte.is_ascii_uppercase())?;
    let mut request = String::new();
    while !request.ends_with("\r\n\r\n") {
        input
            .read_line(&mut request)
            .ok()
            .filter(|&length| length > 0)?;
    }
    let length = request
        .lines()
        .find_map(|line| line.strip_prefix("content-length: "));
    let length = length.map_or(0, |length| length.parse().unwrap());
    input.take(length).read_to_string(&mut request).ok()?;
    Some(request)
}

/// `status` may be followed by further header lines.
pub fn head(stream: &mut TcpStream, status: &str, length: usize) {
    let head =
        format!("HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n");
    _ = stream.write_all(head.as_bytes());
}

pub fn reply(stream: &mut TcpStream, status: &str, body: impl AsRef<[u8]>) {
    head(stream, status, body.as_ref().len());
    _ = stream.write_all(body.as_ref());
}

/// Sends nothing until the client hangs up.
pub fn stall(stream: &mut TcpStream) {
    _ = stream.read(&mut [0]);
}
