//! HTTP/1.1 messages, as much of them as Firecracker's clients use.

use std::fmt::{self, Display};

use serde_json::{Value, json};

use crate::Fault;

/// The request line and the headers together.
pub const MAX_HEAD_SIZE: usize = 8192;
const MAX_HEADERS: usize = 64;
const PROMETHEUS_TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";

pub const CONTINUE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";

/// The methods of Firecracker's API.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "HTTP explains them")]
pub enum Method {
    Delete,
    Get,
    Patch,
    Put,
}

impl Method {
    const ALL: [Self; 4] = [Self::Delete, Self::Get, Self::Patch, Self::Put];

    fn name(self) -> &'static str {
        match self {
            Self::Delete => "DELETE",
            Self::Get => "GET",
            Self::Patch => "PATCH",
            Self::Put => "PUT",
        }
    }
}

impl Display for Method {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

/// A whole request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    pub(crate) method: Method,
    pub(crate) path: String,
    pub(crate) body: Vec<u8>,
    /// The client wants the connection closed after the reply.
    pub(crate) is_last: bool,
}

impl Request {
    pub(crate) fn steps(&self) -> impl Iterator<Item = &str> {
        self.path.split('/').filter(|step| !step.is_empty())
    }
}

/// Shows only the method and the path, because the body may hold secrets.
impl Display for Request {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {}", self.method, self.path)
    }
}

/// The reply to a request: `Ok(Some(_))` is sent as status 200, `Ok(None)` as 204, and `Err` as
/// 400. The body is JSON, except that a string in reply to `GET /metrics` is sent as plain text.
pub type Reply = Result<Option<Value>, Fault>;

pub fn encode(reply: Reply, is_last: bool) -> Vec<u8> {
    let (status, body) = match reply {
        Ok(None) => ("204 No Content", None),
        Ok(value) => ("200 OK", value),
        Err(fault) => (
            "400 Bad Request",
            Some(json!({ "fault_message": fault.to_string() })),
        ),
    };
    let content = body.map(|body| ("application/json", body.to_string()));
    message(status, content, is_last)
}

pub fn encode_for(request: &Request, reply: Reply) -> Vec<u8> {
    match reply {
        Ok(Some(Value::String(text))) if request.steps().eq(["metrics"]) => {
            message("200 OK", Some((PROMETHEUS_TEXT, text)), request.is_last)
        }
        reply => encode(reply, request.is_last),
    }
}

/// `content` is a media type and a body.
fn message(status: &str, content: Option<(&str, String)>, is_last: bool) -> Vec<u8> {
    let connection = if is_last { "close" } else { "keep-alive" };
    let content = content.map_or("\r\n".into(), |(kind, body)| {
        let length = body.len();
        format!("Content-Type: {kind}\r\nContent-Length: {length}\r\n\r\n{body}")
    });
    format!("HTTP/1.1 {status}\r\nServer: tallyvm\r\nConnection: {connection}\r\n{content}").into()
}

/// What the decoder found in a client's input.
#[derive(Debug, PartialEq, Eq)]
pub enum Event {
    /// The client waits for [`CONTINUE`] before it sends its body.
    Expectation,
    Request(Request),
}

/// Cuts the bytes of one connection into requests.
pub struct Decoder {
    max_body_size: usize,
    input: Vec<u8>,
    /// A request that waits for its body, and the length of that.
    pending: Option<(Request, usize)>,
}

impl Decoder {
    pub fn new(max_body_size: usize) -> Self {
        Self {
            max_body_size,
            input: Vec::new(),
            pending: None,
        }
    }

    /// Memory stays bounded if this is called only when [`next`](Self::next) has nothing.
    pub fn push(&mut self, bytes: &[u8]) {
        self.input.extend(bytes);
    }

    /// A fault ends the connection, because the start of the next request is then unknown.
    pub fn next(&mut self) -> Result<Option<Event>, Fault> {
        if self.pending.is_none() && self.take_head()? {
            return Ok(Some(Event::Expectation));
        }
        let whole = self
            .pending
            .take_if(|(_, length)| *length <= self.input.len());
        Ok(whole.map(|(mut request, length)| {
            request.body.extend(self.input.drain(..length));
            Event::Request(request)
        }))
    }

    /// Returns whether it parsed a request head with `Expect: 100-continue`.
    fn take_head(&mut self) -> Result<bool, Fault> {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut head = httparse::Request::new(&mut headers);
        let size = match head.parse(&self.input[..self.input.len().min(MAX_HEAD_SIZE)]) {
            Ok(httparse::Status::Complete(size)) => size,
            Ok(httparse::Status::Partial) if self.input.len() < MAX_HEAD_SIZE => return Ok(false),
            Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders) => {
                return Err(Fault::new(format_args!(
                    "a request has at most {MAX_HEADERS} headers, in {MAX_HEAD_SIZE} bytes"
                )));
            }
            Err(error) => return Err(Fault::new(format_args!("not an HTTP request: {error}"))),
        };
        let method = Method::ALL
            .into_iter()
            .find(|method| Some(method.name()) == head.method)
            .ok_or_else(|| Fault::new("the method is one of GET, PUT, PATCH and DELETE"))?;
        let length = self.body_length(head.headers)?;
        let has = |name, token: &str| {
            values(head.headers, name).any(|value| value.eq_ignore_ascii_case(token.as_bytes()))
        };
        let request = Request {
            method,
            path: without_host(head.path.unwrap_or_default()).into(),
            body: Vec::new(),
            is_last: has("connection", "close")
                || (head.version == Some(0) && !has("connection", "keep-alive")),
        };
        let is_expecting = length > 0 && has("expect", "100-continue");
        self.pending = Some((request, length));
        self.input.drain(..size);
        Ok(is_expecting)
    }

    fn body_length(&self, headers: &[httparse::Header<'_>]) -> Result<usize, Fault> {
        if values(headers, "transfer-encoding").any(|coding| coding != b"identity") {
            return Err(Fault::new(
                "Transfer-Encoding is not supported; send a Content-Length",
            ));
        }
        let mut lengths = values(headers, "content-length");
        let digits = lengths.next().unwrap_or(b"0");
        let is_number = !digits.is_empty() && digits.iter().all(u8::is_ascii_digit);
        if !is_number || lengths.any(|other| other != digits) {
            return Err(Fault::new("Content-Length is one number"));
        }
        let digits = String::from_utf8_lossy(digits);
        let limit = self.max_body_size;
        digits
            .parse()
            .ok()
            .filter(|&length| length <= limit)
            .ok_or_else(|| {
                Fault::new(format_args!(
                    "a body of {digits} bytes is over the limit of {limit}; \
                 send less, or raise --http-api-max-payload-size"
                ))
            })
    }
}

/// The items of all the headers called `name`.
fn values<'a>(headers: &[httparse::Header<'a>], name: &str) -> impl Iterator<Item = &'a [u8]> {
    headers
        .iter()
        .filter(move |header| header.name.eq_ignore_ascii_case(name))
        .flat_map(|header| header.value.split(|&byte| byte == b','))
        .map(<[u8]>::trim_ascii)
}

fn without_host(target: &str) -> &str {
    match target.strip_prefix("http://") {
        Some(rest) => rest.find('/').map_or("/", |slash| &rest[slash..]),
        None => target,
    }
}
