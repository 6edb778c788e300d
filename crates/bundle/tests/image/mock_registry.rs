//! Registries that stall, refuse, redirect or want a token.

use std::fs;
use std::io::Write;
use std::net::TcpStream;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use serde_json::json;
use tallyvm_bundle::image::{Error, Image};

use crate::layout::{Layout, digest, noise};
use crate::mock::{head, reply, serve, stall};
use crate::work::{Work, prints, pull_if_child};

const LAYER_SIZE: usize = 200_000;

/// Makes an image, and returns a function from a request to the blob that it asks for.
fn blobs(work: &Work) -> impl Fn(&str) -> Vec<u8> + Clone + use<> {
    let layout = Layout::new(work);
    let manifest = layout.path(&layout.image(&[noise(LAYER_SIZE)]).manifest);
    move |request| {
        let path = match request.split_once("/blobs/sha256:") {
            Some((_, rest)) => manifest.with_file_name(&rest[..64]),
            None => manifest.clone(),
        };
        fs::read(path).unwrap()
    }
}

/// A registry that sends the layer in a way of its own.
fn with_layer(work: &Work, send: fn(&[u8], &mut TcpStream)) -> String {
    let blobs = blobs(work);
    serve(move |request, stream| match blobs(request) {
        layer if layer.len() > LAYER_SIZE => send(&layer, stream),
        document => reply(stream, "200 OK", document),
    })
}

fn pull(work: &Work, address: &str, timeout: Duration) -> Result<Image, Error> {
    let cache = work.cache.clone().stall_timeout(timeout);
    cache.pull(format!("{address}/app").as_ref(), &mut |_| {})
}

const PATIENT: Duration = Duration::from_secs(30);

#[test]
fn a_stall_ends_the_pull() {
    let work = Work::new();
    let silent = serve(|_, stream| stall(stream));
    let halfway = with_layer(&work, |layer, stream| {
        head(stream, "200 OK", layer.len());
        _ = stream.write_all(&layer[..layer.len() / 2]);
        stall(stream);
    });
    for address in [silent, halfway] {
        let result = pull(&work, &address, Duration::from_millis(300));
        work.refuses(result, &[&address, "sent nothing for 300ms"]);
    }
}

#[test]
fn a_slow_pull_may_outlast_the_stall_timeout() {
    let work = Work::new();
    let address = with_layer(&work, |layer, stream| {
        head(stream, "200 OK", layer.len());
        for chunk in layer.chunks(LAYER_SIZE / 50) {
            thread::sleep(Duration::from_millis(50));
            _ = stream.write_all(chunk);
        }
    });
    assert!(
        pull(&work, &address, Duration::from_secs(2))
            .unwrap()
            .disk
            .exists()
    );
}

#[test]
fn a_broken_or_altered_download_is_refused() {
    let work = Work::new();
    let broken = with_layer(&work, |layer, stream| {
        head(stream, "200 OK", layer.len());
        _ = stream.write_all(&layer[..layer.len() / 2]);
    });
    work.refuses(
        pull(&work, &broken, PATIENT),
        &["the connection to", "try again"],
    );
    let altered = with_layer(&work, |layer, stream| {
        reply(stream, "200 OK", vec![0; layer.len()])
    });
    work.refuses(
        pull(&work, &altered, PATIENT),
        &["layer 1 of 1 is damaged: its digest"],
    );
    let pinned = format!("{altered}/app@{}", digest(b"another manifest"));
    let result = work.cache.get(pinned.as_ref(), &mut |_| {});
    work.refuses(result, &["manifest is damaged: its digest"]);
}

#[test]
fn each_refusal_has_its_message() {
    let work = Work::new();
    let complaint = r#"{"errors":[{"message":"out of\u001b order"}]}"#;
    for (status, body, words) in [
        (
            "429 Slow\r\nRetry-After: 120",
            "",
            "limits the rate of pulls; try again in 120s",
        ),
        ("429 Slow", "", "limits the rate of pulls; try again later"),
        ("503 Sorry", complaint, "status 503 (out of order)"),
        ("307 Moved\r\nLocation: /again", "", "redirects without end"),
        (
            "307 Moved\r\nLocation: ftp://127.0.0.1/",
            "",
            "without HTTPS",
        ),
        ("200 OK", r#"{"fsLayers":[]}"#, "schema 1"),
        ("200 OK", "<html>", "manifest is damaged"),
    ] {
        let address = serve(move |_, stream| reply(stream, status, body));
        work.refuses(pull(&work, &address, PATIENT), &[words]);
    }
    let address = with_layer(&work, |_, stream| reply(stream, "429 Slow", ""));
    work.refuses(pull(&work, &address, PATIENT), &["limits the rate"]);
}

#[test]
fn tokens_are_renewed_and_reach_neither_a_redirect_nor_a_proxy() {
    if pull_if_child() {
        return;
    }
    let work = Work::new();
    let blobs = blobs(&work);
    let (to_log, log) = mpsc::channel();
    let logging = |name: &'static str| {
        let to_log = to_log.clone();
        move |request: &str| to_log.send((name, request.to_owned())).unwrap()
    };

    let note = logging("proxy");
    let proxy = serve(move |request, _| note(request));
    let note = logging("storage");
    let stored = blobs.clone();
    let storage = serve(move |request, stream| {
        note(request);
        reply(stream, "200 OK", stored(request));
    });
    let note = logging("tokens");
    let issued = AtomicUsize::new(0);
    let tokens = serve(move |request, stream| {
        note(request);
        let token = issued.fetch_add(1, Ordering::Relaxed).to_string();
        reply(
            stream,
            "200 OK",
            json!({ "access_token": token }).to_string(),
        );
    });
    // Each token is good for one request.
    let used = AtomicUsize::new(0);
    let registry = serve(move |request, stream| {
        if !request.contains(&format!("Bearer {}\r", used.load(Ordering::Relaxed))) {
            let challenge = format!("Bearer realm=\"http://{tokens}/token\",service=\"mock\"");
            return reply(
                stream,
                &format!("401 No\r\nWWW-Authenticate: {challenge}"),
                "",
            );
        }
        used.fetch_add(1, Ordering::Relaxed);
        match request.split(' ').nth(1).unwrap() {
            path if path.contains("/blobs/") => {
                reply(
                    stream,
                    &format!("307 Moved\r\nLocation: http://{storage}{path}"),
                    "",
                );
            }
            _ => reply(stream, "200 OK", blobs(request)),
        }
    });

    for (login, sign) in [
        (
            json!({}),
            "GET /token?scope=repository%3Aapp%3Apull&service=mock ",
        ),
        (json!({ "auth": "YTpi" }), "authorization: Basic YTpi"),
        (
            json!({ "identitytoken": "lasting" }),
            "refresh_token=lasting",
        ),
    ] {
        work.cache.prune(Duration::ZERO).unwrap();
        work.set_docker_config(&json!({ "auths": { &registry: login } }));
        let mut child = work.child(&format!("{registry}/app"));
        child.env("ALL_PROXY", format!("http://{proxy}"));
        prints(
            child.env_remove("NO_PROXY").env_remove("no_proxy"),
            "pulled sha256:",
        );
        let requests: Vec<_> = log.try_iter().collect();
        assert_eq!(requests.len(), 5, "{requests:?}");
        for (server, request) in requests {
            match server {
                "tokens" => assert!(request.contains(sign), "{request}"),
                "storage" => assert!(!request.contains("authorization"), "{request}"),
                _ => panic!("the proxy got {request}"),
            }
        }
    }
}
