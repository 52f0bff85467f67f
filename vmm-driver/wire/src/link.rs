//! Ordered, exactly-once delivery over a connection that may be cut at any byte.
//!
//! Each side numbers its messages and keeps them until the other acknowledges them. A connection
//! opens with a greeting from each side that says how many it has received, and the rest are sent
//! again. Acknowledgements ride on other traffic, and no timer runs, so an idle link is silent.

use std::collections::VecDeque;
use std::marker::PhantomData;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::framing::{self, Deframer};
use crate::{Hello, MAX_CHUNK, MAX_PROGRAM, ToGuest, ToHost, Welcome};

/// A bare acknowledgement goes out once this many bytes have arrived without one.
const ACK_AFTER: usize = 16 << 10;
/// Room in a frame beyond its largest payload.
const FRAME_SLACK: usize = 1 << 20;
/// A drained write buffer larger than this is freed, so that idle links stay small.
const IDLE_BUFFER: usize = 16 << 10;

/// The host's end.
pub type HostLink = Link<Hello, ToGuest, Welcome, ToHost>;
/// The agent's end.
pub type GuestLink = Link<Welcome, ToHost, Hello, ToGuest>;

/// The peer broke the protocol.
#[derive(Debug, thiserror::Error, PartialEq, Eq)]
pub enum LinkError {
    #[error("a frame is longer than {limit} bytes")]
    Oversized { limit: usize },
    #[error("a frame cannot be decoded: {0}")]
    Malformed(#[from] postcard::Error),
    #[error("message {got} arrived in place of message {expected}")]
    OutOfOrder { expected: u64, got: u64 },
    #[error("{acknowledged} messages were acknowledged but {sent} were sent")]
    FalseAck { acknowledged: u64, sent: u64 },
}

#[derive(Serialize, Deserialize)]
enum Frame<G, M> {
    Greeting { nonce: u64, received: u64, greeting: G },
    Message { number: u64, received: u64, message: M },
    Ack { received: u64 },
    Farewell,
}

/// What [`Link::receive`] found.
#[derive(Debug, PartialEq, Eq)]
pub enum Received<G, M> {
    /// On the host, the answer to the latest [`HostLink::dial`]. In the guest, a new connection,
    /// to be answered at once with [`GuestLink::answer`].
    Greeting(G),
    Message(M),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// No connection; messages are kept for the next.
    Down,
    /// Host only: everything is stale until a greeting with this nonce.
    Dialled {
        nonce: u64,
    },
    /// Guest only: a greeting arrived and awaits its answer.
    Called {
        nonce: u64,
        received: u64,
    },
    Up,
    /// Host only: it has said farewell, and listens until the guest does.
    Leaving,
}

/// One end of a link. It sends greetings `SG` and messages `SM`, and receives `RG` and `RM`.
#[derive(Debug)]
pub struct Link<SG, SM, RG, RM> {
    phase: Phase,
    answers: bool,
    /// Whether the counts of sent, and of received, messages are still to be learnt from the peer.
    unknown: (bool, bool),
    deframer: Deframer,
    /// Messages received so far, and their bytes since the peer was last told.
    received: u64,
    unreported: usize,
    /// Messages acknowledged so far, and the encodings of those sent since.
    acknowledged: u64,
    unacknowledged: VecDeque<Vec<u8>>,
    backlog: usize,
    out: Vec<u8>,
    written: usize,
    types: PhantomData<(SG, SM, RG, RM)>,
}

impl HostLink {
    pub fn host() -> Self {
        Self::new(false, MAX_CHUNK + FRAME_SLACK / 4)
    }

    /// A link that takes the place of one whose state is lost. It receives all that the guest has not
    /// had acknowledged. Nothing may be sent before the first greeting.
    pub fn successor() -> Self {
        Self { unknown: (true, true), ..Self::host() }
    }

    /// Starts a new connection. `nonce` must differ from that of every earlier one to this guest,
    /// those of the snapshot's source included.
    pub fn dial(&mut self, nonce: u64, hello: &Hello) {
        self.greet(nonce, hello);
        self.phase = Phase::Dialled { nonce };
    }

    /// Asks the guest to act on all that was sent, and then to stay silent until the next greeting.
    /// The link is [down](Self::is_down) once it has agreed.
    ///
    /// A restored guest cannot tell that it is a fork until it is greeted. If it were snapshotted
    /// with its link up, it would send what its jobs do meanwhile to a session that is not there.
    pub fn say_farewell(&mut self) {
        if self.phase == Phase::Up {
            self.phase = Phase::Leaving;
            self.write(&Frame::Farewell);
        }
    }
}

impl GuestLink {
    pub fn guest() -> Self {
        Self::new(true, MAX_PROGRAM + FRAME_SLACK)
    }

    /// Forgets all traffic so far. Call it before [`Self::answer`] when the greeting opens a new
    /// session: what the snapshot had not yet delivered belongs to its source.
    pub fn forget_session(&mut self) {
        self.unacknowledged.clear();
        (self.received, self.acknowledged, self.backlog) = (0, 0, 0);
    }

    /// Answers the greeting just received, and sends again what the host lacks.
    pub fn answer(&mut self, welcome: &Welcome) -> Result<(), LinkError> {
        let Phase::Called { nonce, received } = self.phase else { return Ok(()) };
        self.greet(nonce, welcome);
        self.resume(received)
    }
}

impl<SG: Serialize, SM: Serialize, RG: DeserializeOwned, RM: DeserializeOwned> Link<SG, SM, RG, RM> {
    fn new(answers: bool, frame_limit: usize) -> Self {
        Self {
            phase: Phase::Down,
            answers,
            unknown: (false, false),
            deframer: Deframer::new(frame_limit),
            received: 0,
            unreported: 0,
            acknowledged: 0,
            unacknowledged: VecDeque::new(),
            backlog: 0,
            out: Vec::new(),
            written: 0,
            types: PhantomData,
        }
    }

    /// Queues a message, connected or not.
    pub fn send(&mut self, message: &SM) {
        let number = self.sent();
        let body = encode(&Frame::<&SG, &SM>::Message { number, received: self.received, message });
        if self.phase == Phase::Up {
            framing::frame(&body, &mut self.out);
            self.unreported = 0;
        }
        self.backlog += body.len();
        self.unacknowledged.push_back(body);
    }

    /// Consumes `input` up to the next greeting or message, or all of it if there is none.
    pub fn receive(&mut self, input: &mut &[u8]) -> Result<Option<Received<RG, RM>>, LinkError> {
        while let Some(body) = self.deframer.next(input)? {
            match (postcard::from_bytes::<Frame<RG, RM>>(&body)?, self.phase) {
                (Frame::Greeting { nonce, received, greeting }, _) if self.answers => {
                    self.phase = Phase::Called { nonce, received };
                    return Ok(Some(Received::Greeting(greeting)));
                }
                (Frame::Greeting { nonce, received, greeting }, phase)
                    if phase == Phase::Dialled { nonce } =>
                {
                    if std::mem::take(&mut self.unknown.0) {
                        self.acknowledged = received.min(u64::MAX / 2);
                    }
                    self.resume(received)?;
                    return Ok(Some(Received::Greeting(greeting)));
                }
                (Frame::Message { number, received, message }, Phase::Up | Phase::Leaving) => {
                    if std::mem::take(&mut self.unknown.1) {
                        self.received = number.min(u64::MAX / 2);
                    }
                    if number != self.received {
                        return Err(LinkError::OutOfOrder { expected: self.received, got: number });
                    }
                    self.acknowledge(received)?;
                    self.received += 1;
                    self.unreported += body.len();
                    return Ok(Some(Received::Message(message)));
                }
                (Frame::Ack { received }, Phase::Up) => self.acknowledge(received)?,
                (Frame::Farewell, Phase::Up) if self.answers => {
                    self.phase = Phase::Down;
                    self.write(&Frame::Farewell);
                }
                (Frame::Farewell, Phase::Leaving) => self.phase = Phase::Down,
                _ => {}
            }
        }
        Ok(None)
    }

    /// The bytes to write to the connection next. Report progress with [`Self::wrote`].
    pub fn outgoing(&mut self) -> &[u8] {
        if self.phase == Phase::Up && self.unreported >= ACK_AFTER && self.out.is_empty() {
            self.unreported = 0;
            self.write(&Frame::Ack { received: self.received });
        }
        &self.out[self.written..]
    }

    /// Records that the first `count` bytes of [`Self::outgoing`] were written.
    pub fn wrote(&mut self, count: usize) {
        self.written += count;
        if self.written * 2 >= self.out.len() {
            self.out.drain(..self.written);
            self.written = 0;
        }
        if self.out.is_empty() && self.out.capacity() > IDLE_BUFFER && self.backlog < IDLE_BUFFER {
            self.out = Vec::new();
        }
    }

    /// Records that the connection is gone.
    pub fn hang_up(&mut self) {
        self.phase = Phase::Down;
        self.out.clear();
        self.written = 0;
    }

    /// Whether both greetings of the current connection have passed.
    pub fn is_up(&self) -> bool {
        self.phase == Phase::Up
    }

    /// Whether the host's greeting is still unanswered.
    pub fn is_dialling(&self) -> bool {
        matches!(self.phase, Phase::Dialled { .. })
    }

    /// Whether nothing will pass until the next greeting.
    pub fn is_down(&self) -> bool {
        self.phase == Phase::Down
    }

    /// Bytes held for the peer. Senders of bulk data wait while this is large.
    pub fn backlog(&self) -> usize {
        self.backlog.max(self.out.len() - self.written)
    }

    fn sent(&self) -> u64 {
        self.acknowledged + self.unacknowledged.len() as u64
    }

    fn greet(&mut self, nonce: u64, greeting: &SG) {
        self.hang_up();
        self.unreported = 0;
        self.write(&Frame::Greeting { nonce, received: self.received, greeting });
    }

    fn write(&mut self, frame: &Frame<&SG, &SM>) {
        framing::frame(&encode(frame), &mut self.out);
    }

    fn resume(&mut self, peer_received: u64) -> Result<(), LinkError> {
        self.acknowledge(peer_received)?;
        self.phase = Phase::Up;
        for body in &self.unacknowledged {
            framing::frame(body, &mut self.out);
        }
        Ok(())
    }

    fn acknowledge(&mut self, count: u64) -> Result<(), LinkError> {
        if count > self.sent() {
            return Err(LinkError::FalseAck { acknowledged: count, sent: self.sent() });
        }
        while self.acknowledged < count {
            self.backlog -= self.unacknowledged.pop_front().map_or(0, |body| body.len());
            self.acknowledged += 1;
        }
        Ok(())
    }
}

fn encode(frame: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(frame).expect("every wire type has a postcard encoding")
}
