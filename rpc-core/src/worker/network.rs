//! A worker's settings for being reached, from its builder or else from the environment.

use std::env;

use crate::kernel::address::Address;
use crate::kernel::error::{Error, Result};
use crate::services::group::description::{Group, Membership};

#[derive(Default)]
pub(super) struct Network {
    pub(super) listen: Vec<Address>,
    pub(super) advertise: Option<String>,
    pub(super) dial_only: bool,
}

impl Network {
    pub(super) fn complete(&mut self, group: &Group) -> Result<()> {
        self.dial_only |= match variable("GRADWIRE_DIAL_ONLY").as_deref() {
            None | Some("0") => false,
            Some("1") => true,
            Some(other) => {
                let message = format!("`GRADWIRE_DIAL_ONLY` cannot be {other:?}: it is 0 or 1");
                return Err(Error::invalid(message));
            }
        };
        // A visitor may be started beside a member, whose port these name.
        if group.membership != Membership::Visitor {
            self.advertise = self.advertise.take().or_else(|| variable("GRADWIRE_ADVERTISE"));
            if let Some(text) = variable("GRADWIRE_LISTEN").filter(|_| self.listen.is_empty()) {
                let address = text.parse::<Address>();
                self.listen.push(address.map_err(|error| error.context("`GRADWIRE_LISTEN`"))?);
            }
        }
        let mistake = if group.is_host() {
            "hosts the meeting point"
        } else if group.is_founder.is_some() {
            "admits others"
        } else if !self.listen.is_empty() || self.advertise.is_some() {
            "is told where to `listen` or what to `advertise`"
        } else {
            return Ok(());
        };
        match self.dial_only {
            true => Err(Error::invalid(format!(
                "a worker that {mistake} cannot only dial (`dial_only` or `GRADWIRE_DIAL_ONLY`)"
            ))),
            false => Ok(()),
        }
    }

    /// The host and the port that peers are to be given.
    pub(super) fn advertised(&self) -> Result<(Option<String>, Option<u16>)> {
        let Some(text) = &self.advertise else { return Ok((None, None)) };
        let host_alone = || Address::any_loopback_port().on_host(text).to_string().parse();
        let with_port = text.parse::<Address>().ok().filter(|it| it.scheme().is_none());
        match with_port.as_ref().and_then(Address::host_and_port) {
            Some((host, port @ 1..)) => Ok((Some(host.to_owned()), Some(port))),
            None if matches!(host_alone(), Ok(Address { .. })) => Ok((Some(text.clone()), None)),
            _ => Err(Error::invalid(format!(
                "`advertise` (or `GRADWIRE_ADVERTISE`) cannot be {text:?}: write `host` or `host:port`"
            ))),
        }
    }
}

/// An empty one counts as not set, as scripts and manifests leave them.
fn variable(name: &str) -> Option<String> {
    Some(env::var_os(name)?.to_string_lossy().trim().to_owned()).filter(|text| !text.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_is_advertised_with_or_without_a_port() {
        let read = |text: &str| {
            Network { advertise: Some(text.to_owned()), ..Network::default() }.advertised().ok()
        };
        for (text, host, port) in [
            ("a.b", "a.b", None),
            ("a.b:9", "a.b", Some(9)),
            ("::1", "::1", None),
            ("[::1]:9", "::1", Some(9)),
        ] {
            assert_eq!(read(text), Some((Some(host.to_owned()), port)));
        }
        for text in ["", "a:0", "a:65536", "a b", "tcp://a:1", "a:"] {
            assert_eq!(read(text), None, "{text}");
        }
    }
}
