use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use tempfile::TempDir;

use super::*;
use crate::Reply;

const GET: &[u8] = b"GET / HTTP/1.1\r\n\r\n";

/// A server that the test's own thread drives, so one that waited for a client would hang it.
struct Rig {
    server: Server,
    directory: TempDir,
    answered: usize,
}

impl Rig {
    fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        Self {
            server: Server::bind(&directory.path().join("api"), 100).unwrap(),
            directory,
            answered: 0,
        }
    }

    fn turns(&mut self, count: usize) {
        for _ in 0..count {
            self.server.wait(None, Some(Duration::ZERO)).unwrap();
            self.server.serve(|request| {
                self.answered += 1;
                Reply::Ok(Some(format!("{request} {}", request.body.len()).into()))
            });
        }
    }

    fn connect(&mut self, bytes: &[u8]) -> UnixStream {
        let mut client = UnixStream::connect(self.directory.path().join("api")).unwrap();
        client.set_nonblocking(true).unwrap();
        client.write_all(bytes).unwrap();
        self.turns(4);
        client
    }
}

/// What has arrived, and whether that is the end.
fn received(mut client: &UnixStream) -> (String, bool) {
    let mut text = String::new();
    let is_closed = client.read_to_string(&mut text).is_ok();
    (text, is_closed)
}

#[test]
fn stalled_clients_make_way_and_an_active_one_keeps_its_place() {
    let mut rig = Rig::new();
    let mut active = rig.connect(b"");
    let stalled = Vec::from_iter((0..3 * MAX_CONNECTIONS).map(|_| {
        active.write_all(GET).unwrap();
        let client = rig.connect(b"PUT /a HTTP/1.1\r\nContent-Length: 9\r\n\r\nhalf");
        assert!(received(&active).0.ends_with("\"GET / 0\""));
        client
    }));
    assert_eq!(rig.server.connections.len(), MAX_CONNECTIONS);
    assert_eq!(received(&stalled[0]), (String::new(), true));
    assert!(received(&rig.connect(GET)).0.starts_with("HTTP/1.1 200"));
}

#[test]
fn a_client_that_floods_and_never_reads_holds_up_only_itself() {
    let mut rig = Rig::new();
    let mut flooder = rig.connect(b"");
    let mut sent = 0;
    while flooder.write(&GET.repeat(100)).is_ok() {
        sent += 100;
        rig.turns(100);
        assert!(sent < 1_000_000, "the server reads on without bound");
    }
    let answered = rig.answered;
    assert!(received(&rig.connect(GET)).0.starts_with("HTTP/1.1 200"));
    assert_eq!(rig.answered, answered + 1);
    assert!(!rig.server.connections.iter().any(Connection::has_backlog));

    let mut replies = 0;
    while let (text, false) = received(&flooder)
        && !text.is_empty()
    {
        replies += text.matches("HTTP/1.1 200").count();
        rig.turns(100);
    }
    assert_eq!(replies, sent);
}

#[test]
fn a_body_over_the_limit_is_refused_before_it_is_sent() {
    let mut rig = Rig::new();
    let head = |length| {
        format!("PUT /a HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: {length}\r\n\r\n")
    };
    let mut client = rig.connect(head(100).as_bytes());
    assert!(received(&client).0.starts_with("HTTP/1.1 100"));
    client.write_all(&[b' '; 100]).unwrap();
    rig.turns(2);
    assert!(received(&client).0.ends_with("\"PUT /a 100\""));

    client.write_all(head(101).as_bytes()).unwrap();
    rig.turns(2);
    // A client that sends it all the same meets no broken pipe, and is not obeyed.
    client.write_all(&GET.repeat(10)).unwrap();
    rig.turns(2);
    let (text, is_closed) = received(&client);
    assert!(
        text.starts_with("HTTP/1.1 400") && text.contains("limit of 100"),
        "{text}"
    );
    assert_eq!((is_closed, rig.answered), (true, 1));
}

#[test]
fn a_client_that_has_finished_sending_gets_all_its_replies() {
    let mut rig = Rig::new();
    let mut client = rig.connect(b"");
    client.write_all(&GET.repeat(3)).unwrap();
    client.shutdown(std::net::Shutdown::Write).unwrap();
    rig.turns(6);
    let (text, is_closed) = received(&client);
    assert_eq!((text.matches("HTTP/1.1 200").count(), is_closed), (3, true));

    let (text, is_closed) = received(&rig.connect(b"GET http://host/vm HTTP/1.0\r\n\r\n"));
    assert!(text.ends_with("\"GET /vm 0\"") && is_closed, "{text}");
}

#[test]
fn a_deferred_reply_keeps_its_place_and_holds_up_no_other_client() {
    let mut rig = Rig::new();
    let slow = rig.connect(b"");
    (&slow)
        .write_all(&[b"PUT /slow HTTP/1.1\r\n\r\n", GET].concat())
        .unwrap();
    let (reply, later) = std::sync::mpsc::channel();
    let mut later = Some(later);
    rig.server.wait(None, None).unwrap();
    rig.server
        .serve_or_defer(|_| Answer::Later(later.take().unwrap()));

    let other = rig.connect(GET);
    assert!(received(&other).0.ends_with("\"GET / 0\""));
    assert_eq!(received(&slow), (String::new(), false));
    reply.send(Ok(None)).unwrap();
    rig.turns(4);
    let (text, _) = received(&slow);
    assert!(
        text.starts_with("HTTP/1.1 204") && text.ends_with("\"GET / 0\""),
        "{text}"
    );
}
