//! nf_tables transactions. libc lacks the numbers of attributes, which are those of `linux/netfilter/nf_tables.h`.

pub mod list;
mod rule;

use std::io;

use libc::{NLM_F_APPEND, NLM_F_CREATE, NLM_F_EXCL, c_int};

use crate::netlink::{Attributes, Socket, byte};
pub use rule::{Address, Rule, State, Verdict};

/// The family of all our tables. Neither end of an uplink has an IPv6 address or route.
pub const IPV4: u8 = byte(libc::NFPROTO_IPV4);

const SUBSYSTEM: u8 = byte(libc::NFNL_SUBSYS_NFTABLES);
const BATCH_BEGIN: u8 = byte(libc::NFNL_MSG_BATCH_BEGIN);
const BATCH_END: u8 = byte(libc::NFNL_MSG_BATCH_END);

#[derive(Clone, Copy)]
enum Operation {
    NewTable = libc::NFT_MSG_NEWTABLE as isize,
    GetTable = libc::NFT_MSG_GETTABLE as isize,
    DeleteTable = libc::NFT_MSG_DELTABLE as isize,
    NewChain = libc::NFT_MSG_NEWCHAIN as isize,
    GetChain = libc::NFT_MSG_GETCHAIN as isize,
    NewRule = libc::NFT_MSG_NEWRULE as isize,
    GetRule = libc::NFT_MSG_GETRULE as isize,
    DeleteRule = libc::NFT_MSG_DELRULE as isize,
    NewSet = libc::NFT_MSG_NEWSET as isize,
    NewElements = libc::NFT_MSG_NEWSETELEM as isize,
    DeleteElements = libc::NFT_MSG_DELSETELEM as isize,
}

impl Operation {
    fn kind(self) -> u16 {
        u16::from_be_bytes([SUBSYSTEM, self as u8])
    }
}

/// Every kind of object has its table's name as this attribute.
const TABLE: u16 = 1;
const TABLE_FLAGS: u16 = 2;
const TABLE_OWNED: u32 = 2;
const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK: u16 = 4;
const CHAIN_POLICY: u16 = 5;
const CHAIN_TYPE: u16 = 7;
const HOOK_NUMBER: u16 = 1;
const HOOK_PRIORITY: u16 = 2;
const RULE_CHAIN: u16 = 2;
const RULE_EXPRESSIONS: u16 = 4;
const SET_NAME: u16 = 2;
const SET_FLAGS: u16 = 3;
const SET_KEY_TYPE: u16 = 4;
const SET_KEY_LENGTH: u16 = 5;
const SET_ID: u16 = 10;
const SET_DYNAMIC: u32 = libc::NFT_SET_EVAL.cast_unsigned();
const ELEMENTS: u16 = 3;
const ELEMENT_KEY: u16 = 1;
const LIST_ITEM: u16 = 1;
const DATA_VALUE: u16 = 1;
/// What `nft` calls `ipv4_addr` and `inet_service`. The kernel only stores them.
const ADDRESS_TYPE: u32 = 7;
const PORT_TYPE: u32 = 13;

#[derive(Clone, Copy, PartialEq)]
pub enum Hook {
    Input = libc::NF_INET_LOCAL_IN as isize,
    Forward = libc::NF_INET_FORWARD as isize,
    Output = libc::NF_INET_LOCAL_OUT as isize,
    /// Sees the first packet of each flow.
    SourceNat = libc::NF_INET_POST_ROUTING as isize,
}

#[derive(Clone, Copy)]
pub enum Set {
    Addresses,
    /// The key is an address, a port and two bytes of padding.
    Endpoints,
    /// Addresses that rules add.
    Meter,
}

/// Changes to one table, which take effect together or not at all.
pub struct Batch<'a> {
    table: &'a str,
    requests: Vec<u8>,
}

impl<'a> Batch<'a> {
    pub fn new(table: &'a str) -> Self {
        Self { table, requests: boundary(BATCH_BEGIN) }
    }

    pub fn commit(mut self, socket: &Socket) -> io::Result<()> {
        self.requests.extend(boundary(BATCH_END));
        socket.change(&self.requests)
    }

    /// Makes the table unless it exists.
    pub fn add_table(&mut self) {
        self.push(Operation::NewTable, NLM_F_CREATE, self.object());
    }

    /// Makes a table that only the committing socket can change, and that ends when that is closed.
    pub fn add_owned_table(&mut self) {
        self.push(
            Operation::NewTable,
            NLM_F_CREATE | NLM_F_EXCL,
            self.object().big(TABLE_FLAGS, TABLE_OWNED),
        );
    }

    pub fn delete_table(&mut self) {
        self.push(Operation::DeleteTable, 0, self.object());
    }

    /// Makes a chain that rules can jump to.
    pub fn add_chain(&mut self, name: &str, rules: impl IntoIterator<Item = Rule>) {
        self.push(Operation::NewChain, NLM_F_CREATE, self.object().text(CHAIN_NAME, name));
        self.add_rules(name, rules);
    }

    /// Makes a chain that the kernel calls. What no rule decides is accepted.
    pub fn add_hook(&mut self, name: &str, hook: Hook, rules: impl IntoIterator<Item = Rule>) {
        let (kind, priority) = if hook == Hook::SourceNat {
            ("nat", libc::NF_IP_PRI_NAT_SRC)
        } else {
            ("filter", libc::NF_IP_PRI_FILTER)
        };
        let place =
            Attributes::new().big(HOOK_NUMBER, hook as u32).big(HOOK_PRIORITY, priority.cast_unsigned());
        let chain = self.object().text(CHAIN_NAME, name).nest(CHAIN_HOOK, place).text(CHAIN_TYPE, kind);
        self.push(Operation::NewChain, NLM_F_CREATE, chain);
        self.add_rules(name, rules);
    }

    pub fn replace_rules(&mut self, chain: &str, rules: impl IntoIterator<Item = Rule>) {
        self.push(Operation::DeleteRule, 0, self.object().text(RULE_CHAIN, chain));
        self.add_rules(chain, rules);
    }

    fn add_rules(&mut self, chain: &str, rules: impl IntoIterator<Item = Rule>) {
        for rule in rules {
            let rule = self.object().text(RULE_CHAIN, chain).nest(RULE_EXPRESSIONS, rule.0);
            self.push(Operation::NewRule, NLM_F_CREATE | NLM_F_APPEND, rule);
        }
    }

    pub fn add_set(&mut self, name: &str, set: Set) {
        let (key, length, flags) = match set {
            Set::Addresses => (ADDRESS_TYPE, 4, 0),
            Set::Endpoints => (ADDRESS_TYPE << 6 | PORT_TYPE, 8, 0),
            Set::Meter => (ADDRESS_TYPE, 4, SET_DYNAMIC),
        };
        let named = self.object().text(SET_NAME, name).big(SET_ID, set as u32).big(SET_FLAGS, flags);
        self.push(Operation::NewSet, NLM_F_CREATE, named.big(SET_KEY_TYPE, key).big(SET_KEY_LENGTH, length));
    }

    pub fn add_elements(&mut self, set: &str, keys: &[Vec<u8>]) {
        self.elements(Operation::NewElements, NLM_F_CREATE, set, keys);
    }

    pub fn delete_elements(&mut self, set: &str, keys: &[Vec<u8>]) {
        self.elements(Operation::DeleteElements, 0, set, keys);
    }

    fn elements(&mut self, operation: Operation, flags: c_int, set: &str, keys: &[Vec<u8>]) {
        if !keys.is_empty() {
            let element = |key| Attributes::new().nest(ELEMENT_KEY, value(key));
            let list = keys.iter().fold(Attributes::new(), |list, key| list.nest(LIST_ITEM, element(key)));
            self.push(operation, flags, self.object().text(SET_NAME, set).nest(ELEMENTS, list));
        }
    }

    fn object(&self) -> Attributes {
        Attributes::after(&[IPV4, 0, 0, 0]).text(TABLE, self.table)
    }

    fn push(&mut self, operation: Operation, flags: c_int, object: Attributes) {
        self.requests.extend(object.request(operation.kind(), flags));
    }
}

fn boundary(kind: u8) -> Vec<u8> {
    Attributes::after(&[0, 0, 0, SUBSYSTEM]).request(kind.into(), 0)
}

fn value(bytes: &[u8]) -> Attributes {
    Attributes::new().bytes(DATA_VALUE, bytes)
}
