//! Asking the host's name servers.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, RCODE, ResourceRecord, TYPE, header_buffer};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;

use super::{read_frame, write_frame};

/// For each server. The guest's resolver does the retrying.
const PATIENCE: Duration = Duration::from_secs(2);
/// Some servers send more than the 512 bytes that they should.
const DATAGRAM: usize = 4096;

type Answer = (RCODE, Vec<ResourceRecord<'static>>);

/// The first definite answer, trying the servers in order.
pub async fn ask(servers: &[SocketAddr], name: &str, kind: TYPE) -> io::Result<Answer> {
    let [high, low, ..] = RandomState::new().hash_one(name).to_ne_bytes();
    let mut query = Packet::new_query(u16::from_ne_bytes([high, low]));
    query.set_flags(PacketFlag::RECURSION_DESIRED);
    query.questions.push(Question::new(Name::new_unchecked(name), kind.into(), CLASS::IN.into(), false));
    let mut failure = io::Error::other("the host has no name server");
    for &server in servers {
        match timeout(PATIENCE, ask_one(server, &query)).await.unwrap_or_else(|late| Err(late.into())) {
            Ok(answer @ (RCODE::NoError | RCODE::NameError, _)) => return Ok(answer),
            Ok((code, _)) => failure = io::Error::other(format!("{server} says {code:?}")),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

async fn ask_one(server: SocketAddr, query: &Packet<'_>) -> io::Result<Answer> {
    let bytes = query.build_bytes_vec().map_err(io::Error::other)?;
    let any: IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(server).await?;
    socket.send(&bytes).await?;
    loop {
        let mut reply = Vec::with_capacity(DATAGRAM);
        socket.recv_buf(&mut reply).await?;
        if header_buffer::has_flags(&reply, PacketFlag::TRUNCATION).unwrap_or(false) {
            break;
        } else if let Some(answer) = read(query, &reply) {
            return Ok(answer);
        }
    }
    drop(socket);
    let mut stream = TcpStream::connect(server).await?;
    write_frame(&mut stream, &bytes).await?;
    read(query, &read_frame(&mut stream, u16::MAX.into()).await?).ok_or(io::ErrorKind::InvalidData.into())
}

/// The answer, if this is the reply to the query.
fn read(query: &Packet, reply: &[u8]) -> Option<Answer> {
    let reply = Packet::parse(reply).ok()?;
    let (asked, echoed) = (query.questions.first()?, reply.questions.first()?);
    let matches = reply.id() == query.id()
        && reply.has_flags(PacketFlag::RESPONSE)
        && (&echoed.qname, echoed.qtype) == (&asked.qname, asked.qtype);
    matches.then(|| (reply.rcode(), reply.answers.into_iter().map(ResourceRecord::into_owned).collect()))
}
