//! The lab's name server.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, TcpListener, UdpSocket};
use std::sync::{Arc, Mutex};
use std::thread;

use simple_dns::rdata::{CNAME, RData};
use simple_dns::{CLASS, Name, Packet, PacketFlag, RCODE, ResourceRecord, TYPE};

#[derive(Clone, Default)]
pub struct NameServer(Arc<Mutex<Vec<Vec<u8>>>>);

impl NameServer {
    pub fn start(address: &str) -> Self {
        let (udp, tcp) = (UdpSocket::bind(address).unwrap(), TcpListener::bind(address).unwrap());
        let server = Self::default();
        let (for_udp, for_tcp) = (server.clone(), server.clone());
        thread::spawn(move || {
            let mut query = [0; 2048];
            while let Ok((length, client)) = udp.recv_from(&mut query) {
                udp.send_to(&for_udp.answer(&query[..length], 512), client).unwrap();
            }
        });
        thread::spawn(move || {
            for mut stream in tcp.incoming().flatten() {
                let mut length = [0; 2];
                stream.read_exact(&mut length).unwrap();
                let mut query = vec![0; u16::from_be_bytes(length).into()];
                stream.read_exact(&mut query).unwrap();
                let reply = for_tcp.answer(&query, usize::MAX);
                let length = u16::try_from(reply.len()).unwrap().to_be_bytes();
                stream.write_all(&[&length[..], &reply].concat()).unwrap();
            }
        });
        server
    }

    /// Whether any query so far held these bytes.
    pub fn has_seen(&self, text: &str) -> bool {
        let holds = |query: &Vec<u8>| query.windows(text.len()).any(|window| window == text.as_bytes());
        self.0.lock().unwrap().iter().any(holds)
    }

    fn answer(&self, query: &[u8], room: usize) -> Vec<u8> {
        self.0.lock().unwrap().push(query.into());
        let mut reply = Packet::parse(query).unwrap().into_reply();
        let name = reply.questions[0].qname.to_string();
        reply.answers = records(&name);
        if reply.answers.is_empty() {
            *reply.rcode_mut() = RCODE::NameError;
        } else if reply.questions[0].qtype == TYPE::AAAA.into() {
            reply.answers =
                vec![record(&name, RData::AAAA("2001:db8::2".parse::<Ipv6Addr>().unwrap().into()))];
        }
        if reply.build_bytes_vec().unwrap().len() > room {
            reply.answers.clear();
            reply.set_flags(PacketFlag::TRUNCATION);
        }
        reply.build_bytes_vec().unwrap()
    }
}

fn records(name: &str) -> Vec<ResourceRecord<'static>> {
    let a = |name, address: [u8; 4]| record(name, RData::A(Ipv4Addr::from(address).into()));
    match name {
        "www.test" | "index.test" => vec![a(name, [11, 0, 0, 2])],
        "other.test" => vec![a(name, [11, 0, 0, 3])],
        "alias.test" => vec![
            record(name, RData::CNAME(CNAME(Name::new_unchecked("edge.cdn.test")))),
            a("edge.cdn.test", [11, 0, 0, 4]),
            a("stray.test", [11, 0, 0, 3]),
        ],
        "mirror.test" => vec![a(name, [10, 9, 0, 2])],
        "link-local.test" => vec![a(name, [169, 254, 7, 7])],
        "many.test" => (100..150).map(|last| a(name, [11, 0, 0, last])).collect(),
        _ => Vec::new(),
    }
}

fn record(name: &str, data: RData<'static>) -> ResourceRecord<'static> {
    ResourceRecord::new(Name::new_unchecked(name).into_owned(), CLASS::IN, 300, data)
}
