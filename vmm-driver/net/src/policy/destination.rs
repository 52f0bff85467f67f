//! One entry of an `allow` list.

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use super::PolicyError;
use super::ranges::Cidr;

const LONGEST_NAME: usize = 253;
const LONGEST_LABEL: usize = 63;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Destination {
    pub hosts: Hosts,
    /// For TCP and UDP alike. Without one, every port and ping.
    pub port: Option<u16>,
}

/// Names are in lower case and have no final dot.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Hosts {
    Block(Cidr),
    Name(String),
    /// Every name below this one, at any depth.
    Below(String),
}

impl Hosts {
    pub fn has_name(&self, name: &str) -> bool {
        match self {
            Self::Block(_) => false,
            Self::Name(listed) => listed == name,
            Self::Below(parent) => name.strip_suffix(parent).is_some_and(|rest| rest.ends_with('.')),
        }
    }
}

/// Whether this can stand between the dots of a host name.
pub fn is_label(label: &[u8]) -> bool {
    (1..=LONGEST_LABEL).contains(&label.len())
        && label.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(byte))
}

impl FromStr for Destination {
    type Err = PolicyError;

    fn from_str(word: &str) -> Result<Self, PolicyError> {
        let before_slash = word.split('/').next().unwrap_or(word);
        if word.contains("://") {
            return Err(PolicyError::Url(word.into()));
        } else if word.starts_with('[') || before_slash.parse::<Ipv6Addr>().is_ok() {
            return Err(PolicyError::Ipv6(word.into()));
        }
        let (hosts, port) = word.split_once(':').map_or((word, None), |(hosts, port)| (hosts, Some(port)));
        // No top-level domain is a number, so this is meant as an address.
        let numeric = |text: &str| text.trim_end_matches('.').rsplit('.').next().is_some_and(is_number);
        let hosts = match hosts.split_once('/') {
            Some((address, prefix)) if numeric(address) => block(word, address, prefix)?,
            Some(_) => return Err(PolicyError::Url(word.into())),
            None if numeric(hosts) => block(word, hosts, "32")?,
            None => name(hosts).ok_or_else(|| PolicyError::Name(word.into()))?,
        };
        let port =
            port.map(|port| number(port).filter(|&port| port != 0).ok_or(PolicyError::Port(word.into())));
        Ok(Self { hosts, port: port.transpose()? })
    }
}

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

fn number<T: FromStr>(text: &str) -> Option<T> {
    text.parse().ok().filter(|_| is_number(text))
}

fn block(word: &str, address: &str, prefix: &str) -> Result<Hosts, PolicyError> {
    let address: Ipv4Addr = address.parse().map_err(|_| PolicyError::Address(word.into()))?;
    let prefix = number(prefix).filter(|&prefix| prefix <= 32).ok_or(PolicyError::Prefix(word.into()))?;
    let start = address & Cidr { address, prefix }.mask();
    let block = Cidr { address: start, prefix };
    if start != address {
        return Err(PolicyError::HostBits { word: word.into(), block: block.to_string() });
    }
    Ok(Hosts::Block(block))
}

fn name(text: &str) -> Option<Hosts> {
    let text = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
    let parent = text.strip_prefix("*.");
    let name = parent.unwrap_or(&text);
    let valid = name.len() <= LONGEST_NAME && name.split('.').all(|label| is_label(label.as_bytes()));
    valid.then(|| if parent.is_some() { Hosts::Below(name.into()) } else { Hosts::Name(name.into()) })
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.hosts {
            Hosts::Block(block) => write!(f, "{block}")?,
            // The dot tells a host from a keyword.
            Hosts::Name(name) if super::is_keyword(name) => write!(f, "{name}.")?,
            Hosts::Name(name) => write!(f, "{name}")?,
            Hosts::Below(parent) => write!(f, "*.{parent}")?,
        }
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}
