//! A client for Firecracker's API: HTTP/1.1 with JSON bodies on a Unix socket.

use std::io;

use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::error::Step;
use crate::{Error, Result, Vmm};

const LONGEST_RESPONSE: u64 = 64 << 10;

pub(super) async fn request(stream: &mut UnixStream, method: &str, path: &str, body: &str) -> Result<Value> {
    let request = format!("{method} {path} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    stream.write_all(request.as_bytes()).await.step("write to Firecracker")?;
    let (status, body) = response(stream).await.step("read from Firecracker")?;
    let reply: Value = serde_json::from_slice(&body).unwrap_or_default();
    if (200..300).contains(&status) {
        return Ok(reply);
    }
    let message = reply["fault_message"].as_str().map_or_else(|| format!("status {status}"), str::to_owned);
    Err(Error::Refused { vmm: Vmm::Firecracker, request: format!("{method} {path}"), message })
}

async fn response(stream: &mut UnixStream) -> io::Result<(u16, Vec<u8>)> {
    let mut stream = stream.take(LONGEST_RESPONSE);
    let mut bytes = Vec::with_capacity(512);
    while stream.read_buf(&mut bytes).await? > 0 {
        let mut headers = [httparse::EMPTY_HEADER; 16];
        let mut head = httparse::Response::new(&mut headers);
        let httparse::Status::Complete(start) = head.parse(&bytes).map_err(io::Error::other)? else {
            continue;
        };
        let length = head.headers.iter().find(|header| header.name.eq_ignore_ascii_case("content-length"));
        let length =
            length.and_then(|header| str::from_utf8(header.value).ok()?.trim().parse().ok()).unwrap_or(0);
        if let Some(body) = bytes[start..].get(..length) {
            return Ok((head.code.unwrap_or(0), body.to_vec()));
        }
    }
    Err(io::ErrorKind::UnexpectedEof.into())
}
