//! The guest's name server.

use std::io::{Read, Write};
use std::net::Ipv4Addr;

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, RCODE, ResourceRecord, TYPE};

use crate::support::{Sandbox, echo, in_lab};

const SERVER: &str = "192.0.0.1:53";

fn query(name: &str, kind: TYPE) -> Packet<'_> {
    let mut query = Packet::new_query(77);
    query.questions.push(Question::new(Name::new_unchecked(name), kind.into(), CLASS::IN.into(), false));
    query
}

fn exchange(sandbox: &Sandbox, query: &Packet) -> Vec<u8> {
    let (socket, mut reply) = (sandbox.udp(SERVER), vec![0; 4096]);
    socket.send(&query.build_bytes_vec().unwrap()).unwrap();
    let length = socket.recv(&mut reply).unwrap();
    reply[..length].into()
}

/// The code, then each address.
fn summary(reply: &[u8]) -> String {
    let reply = Packet::parse(reply).unwrap();
    let addresses = reply.answers.iter().map(|record| match &record.rdata {
        RData::A(a) => format!(" {}", Ipv4Addr::from(a.address)),
        other => format!(" {:?}", other.type_code()),
    });
    format!("{:?}{}", reply.rcode(), addresses.collect::<String>())
}

fn resolve(sandbox: &Sandbox, name: &str) -> String {
    summary(&exchange(sandbox, &query(name, TYPE::A)))
}

#[test]
fn a_listed_name_opens_its_addresses_on_its_port() {
    in_lab(|_, keeper| {
        let sandbox = keeper.sandbox("allow alias.test:7 mirror.test from-hosts.test:8");
        sandbox.expect(&[], &["11.0.0.4:7", "10.9.0.2:7"]);
        assert_eq!(resolve(&sandbox, "Alias.Test"), "NoError 11.0.0.4");
        assert_eq!(resolve(&sandbox, "mirror.test"), "NoError 10.9.0.2");
        assert_eq!(resolve(&sandbox, "from-hosts.test"), "NoError 10.9.0.3");
        sandbox.expect(
            &["11.0.0.4:7", "10.9.0.2:7", "10.9.0.2:8", "10.9.0.3:8"],
            &["11.0.0.4:8", "11.0.0.3:7", "10.9.0.3:7"],
        );
    });
}

#[test]
fn nothing_but_a_listed_name_is_passed_on() {
    in_lab(|lab, keeper| {
        let sandbox = keeper.sandbox("allow www.test");
        assert_eq!(resolve(&sandbox, "secret.www.test"), "NameError");
        assert_eq!(resolve(&sandbox, "from-hosts.test"), "NameError");
        let mut two = query("www.test", TYPE::A);
        two.questions.extend(query("secret.test", TYPE::A).questions);
        assert_eq!(summary(&exchange(&sandbox, &two)), "FormatError");
        let mut padded = query("wWw.test", TYPE::A);
        let extra = RData::A(Ipv4Addr::LOCALHOST.into());
        padded.additional_records.push(ResourceRecord::new(
            Name::new_unchecked("secret"),
            CLASS::IN,
            0,
            extra,
        ));
        assert_eq!(summary(&exchange(&sandbox, &padded)), "NoError 11.0.0.2");
        assert!(lab.names.has_seen("www") && !lab.names.has_seen("secret") && !lab.names.has_seen("wWw"));
    });
}

#[test]
fn names_open_no_private_address_under_public_and_never_a_link_local_one() {
    in_lab(|_, keeper| {
        let mut sandbox = keeper.sandbox("public");
        assert_eq!(resolve(&sandbox, "mirror.test"), "NoError 10.9.0.2");
        assert_eq!(resolve(&sandbox, "missing.test"), "NameError");
        assert_eq!(summary(&exchange(&sandbox, &query("www.test", TYPE::AAAA))), "NoError");
        sandbox.expect(&[], &["10.9.0.2:7"]);

        keeper.set_policy(&mut sandbox, "allow *.test link-local.test:80");
        assert_eq!(resolve(&sandbox, "link-local.test"), "NoError 169.254.7.7");
        let rules = sandbox.jail.sh("nft list ruleset");
        assert!(rules.contains("10.9.0.2") && !rules.contains("169.254"), "{rules}");
    });
}

#[test]
fn addresses_stay_open_while_their_name_stays_listed() {
    in_lab(|_, keeper| {
        let mut sandbox = keeper.sandbox("public");
        resolve(&sandbox, "www.test");
        resolve(&sandbox, "other.test");
        let [kept, cut] = ["11.0.0.2:7", "11.0.0.3:7"].map(|address| sandbox.dial(address).unwrap());
        for policy in ["allow *.test", "allow www.test:7 mirror.test"] {
            keeper.set_policy(&mut sandbox, policy);
            echo(&kept).unwrap();
        }
        echo(&cut).unwrap_err();
        sandbox.expect(&["11.0.0.2:7"], &["11.0.0.2:8", "11.0.0.3:7"]);
        keeper.set_policy(&mut sandbox, "none");
        assert_eq!(resolve(&sandbox, "www.test"), "NameError");
        sandbox.expect(&[], &["11.0.0.2:7"]);
    });
}

#[test]
fn a_long_answer_comes_over_tcp_and_the_most_openings_fit_one_transaction() {
    in_lab(|_, keeper| {
        let list =
            |ports: std::ops::Range<u16>| ports.map(|port| format!(" many.test:{port}")).collect::<String>();
        let mut sandbox = keeper.sandbox(&format!("allow{}", list(1..41)));
        let question = query("many.test", TYPE::A);
        assert!(Packet::parse(&exchange(&sandbox, &question)).unwrap().has_flags(PacketFlag::TRUNCATION));
        let (mut stream, question) = (sandbox.dial(SERVER).unwrap(), question.build_bytes_vec().unwrap());
        for _ in 0..2 {
            stream.write_all(&[&[0, question.len().try_into().unwrap()], &question[..]].concat()).unwrap();
            let mut length = [0; 2];
            stream.read_exact(&mut length).unwrap();
            let mut reply = vec![0; u16::from_be_bytes(length).into()];
            stream.read_exact(&mut reply).unwrap();
            assert_eq!(Packet::parse(&reply).unwrap().answers.len(), 50);
        }
        keeper.set_policy(
            &mut sandbox,
            &format!("public allow{}{}", list(41..81), " 10.8.0.0/16:1".repeat(216)),
        );
        assert_eq!(sandbox.jail.sh("nft list set ip forkd endpoints").matches("11.0.0.").count(), 2000);
    });
}

#[test]
fn damaged_queries_leak_nothing_and_stop_nothing() {
    in_lab(|lab, keeper| {
        let sandbox = keeper.sandbox("allow www.test");
        let socket = sandbox.udp(SERVER);
        let whole = query("secret.test", TYPE::A).build_bytes_vec().unwrap();
        let config =
            ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() };
        let damage = (prop::collection::vec((0..whole.len(), any::<u8>()), 1..4), 0..2 * whole.len());
        let outcome = TestRunner::new(config).run(&damage, |(edits, length)| {
            let mut damaged = whole.clone();
            edits.into_iter().for_each(|(at, byte)| damaged[at] = byte);
            damaged.resize(length, 0xc0);
            socket.send(&damaged).unwrap();
            let reply = exchange(&sandbox, &query("www.test", TYPE::AAAA));
            prop_assert_eq!(Packet::parse(&reply).unwrap().rcode(), RCODE::NoError);
            Ok(())
        });
        outcome.unwrap();
        assert!(!lab.names.has_seen("test"));
    });
}
