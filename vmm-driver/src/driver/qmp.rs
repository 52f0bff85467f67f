//! A client for QEMU's machine protocol: one JSON object a line.

use std::io;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use crate::error::Step;
use crate::{Error, Result, Vmm};

const LONGEST_LINE: u64 = 64 << 10;

pub(super) struct Qmp {
    stream: BufReader<UnixStream>,
    last_id: u64,
    /// Whether the guest has been seen to start running.
    resumed: bool,
}

impl Qmp {
    pub(super) fn new(stream: UnixStream) -> Self {
        // Replies to an earlier client may still be on their way.
        let last_id = getrandom::u32().map_or(0, |random| u64::from(random) << 16);
        Self { stream: BufReader::with_capacity(1024, stream), last_id, resumed: false }
    }

    /// Runs a command. Events that come before its reply are dropped.
    pub(super) async fn execute(&mut self, command: &str, arguments: Value) -> Result<Value> {
        self.last_id += 1;
        let id = self.last_id;
        let request = json!({ "execute": command, "arguments": arguments, "id": id }).to_string();
        self.stream.write_all(request.as_bytes()).await.step("write to QEMU")?;
        let mut reply = self.next(|message| message["id"] == id).await?;
        match reply["error"]["desc"].as_str() {
            Some(message) => {
                Err(Error::Refused { vmm: Vmm::Qemu, request: command.into(), message: message.into() })
            }
            None => Ok(reply["return"].take()),
        }
    }

    pub(super) async fn is_running(&mut self) -> Result<bool> {
        Ok(self.execute("query-status", json!({})).await?["running"] == true)
    }

    /// Waits until device state that has been sent is loaded, which no event marks by default.
    pub(super) async fn await_load(&mut self) -> Result<()> {
        while self.execute("query-status", json!({})).await?["status"] == "inmigrate" {}
        Ok(())
    }

    /// Lets the guest run for the first time, and waits until it does.
    pub(super) async fn start(&mut self) -> Result<()> {
        // The event comes before the reply, unless the device state is still being loaded.
        self.execute("cont", json!({})).await?;
        if !self.resumed {
            self.next(|message| message["event"] == "RESUME").await?;
        }
        Ok(())
    }

    /// Waits for a message that `wanted` accepts.
    pub(super) async fn next(&mut self, wanted: impl Fn(&Value) -> bool) -> Result<Value> {
        loop {
            let mut line = Vec::new();
            let read = (&mut self.stream).take(LONGEST_LINE).read_until(b'\n', &mut line).await;
            if read.step("read from QEMU")? == 0 {
                return Err(io::ErrorKind::UnexpectedEof).step("read from QEMU");
            }
            // An earlier client may have read half of a line.
            let message: Value = serde_json::from_slice(&line).unwrap_or_default();
            self.resumed |= message["event"] == "RESUME";
            if wanted(&message) {
                return Ok(message);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Which order a real QEMU sends is a matter of timing.
    #[tokio::test]
    async fn a_start_is_seen_before_or_after_its_reply() {
        let (event, reply) = ("{\"event\": \"RESUME\"}\n", "{\"id\": 1, \"return\": {}}\n");
        for (said, started) in [([event, reply], true), ([reply, event], true), ([reply, ""], false)] {
            let (near, mut far) = UnixStream::pair().unwrap();
            far.write_all(said.concat().as_bytes()).await.unwrap();
            far.shutdown().await.unwrap();
            assert_eq!(Qmp { last_id: 0, ..Qmp::new(near) }.start().await.is_ok(), started);
        }
    }
}
