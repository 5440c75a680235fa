//! The addresses that the controller may fetch from. It connects to nothing.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;
use reqwest::Url;

/// Clouds' metadata services that are not link-local: Alibaba's, Azure's, Oracle's, and AWS's two
/// and Google's over IPv6.
const METADATA: [IpAddr; 6] = [
    IpAddr::V4(Ipv4Addr::new(100, 100, 100, 200)),
    IpAddr::V4(Ipv4Addr::new(168, 63, 129, 16)),
    IpAddr::V4(Ipv4Addr::new(192, 0, 0, 192)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x23)),
    IpAddr::V6(Ipv6Addr::new(0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254)),
];

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Refused {
    #[error("the controller never fetches from a link-local, metadata or multicast address")]
    Reserved,
    #[error("its address is in none of the controller's --gateway-networks")]
    Unlisted,
    #[error("the controller fetches from a loopback address only if --gateway-networks lists it")]
    Loopback,
}

/// With no network listed, any address is allowed that is neither reserved nor loopback.
#[derive(Clone, Debug, Default)]
pub struct AddressRule {
    pub networks: Vec<IpNet>,
    /// Whether loopback counts as any other address. Otherwise a loopback network must be listed.
    pub allows_loopback: bool,
}

fn is_reserved(address: IpAddr) -> bool {
    let is_local = match address {
        IpAddr::V4(v4) => v4.is_link_local() || v4.is_broadcast() || v4.octets()[0] == 0,
        // NAT64 (RFC 6052) leads to the IPv4 address in the last 32 bits.
        IpAddr::V6(v6) if v6.segments()[..2] == [0x64, 0xff9b] => {
            is_reserved(Ipv4Addr::from_bits(v6.to_bits() as u32).into())
        }
        IpAddr::V6(v6) => v6.is_unicast_link_local() || v6.is_unspecified(),
    };
    is_local || address.is_multicast() || METADATA.contains(&address)
}

impl AddressRule {
    fn check(&self, address: IpAddr) -> Result<(), Refused> {
        let address = address.to_canonical();
        if is_reserved(address) {
            return Err(Refused::Reserved);
        }
        let mut listed = self.networks.iter().filter(|network| network.contains(&address));
        if address.is_loopback() && !self.allows_loopback {
            return listed
                .any(|it| it.network().is_loopback())
                .then_some(())
                .ok_or(Refused::Loopback);
        }
        let is_listed = self.networks.is_empty() || listed.next().is_some();
        is_listed.then_some(()).ok_or(Refused::Unlisted)
    }

    /// Judges a host that is an address, however it was spelt. A name is judged by [`Self::filter`].
    pub fn check_url(&self, url: &Url) -> Result<(), Refused> {
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        host.parse().map_or(Ok(()), |address| self.check(address))
    }

    /// The allowed ones of a name's addresses, or why none is.
    pub fn filter(&self, mut found: Vec<SocketAddr>) -> Result<Vec<SocketAddr>, Refused> {
        let refusal = found.iter().find_map(|one| self.check(one.ip()).err());
        found.retain(|one| self.check(one.ip()).is_ok());
        refusal.filter(|_| found.is_empty()).map_or(Ok(found), Err)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judge(networks: &[&str], host: &str) -> Result<(), Refused> {
        let networks = networks.iter().map(|network| network.parse().unwrap()).collect();
        let rule = AddressRule { networks, allows_loopback: false };
        rule.check_url(&format!("http://{host}:9090").parse().unwrap())
    }

    #[test]
    fn reserved_addresses_are_refused_in_every_spelling_and_whatever_is_listed() {
        let hosts = "169.254.169.254 169.254.0.1 169.254.169.254. 2852039166 0xa9fea9fe 0251.0376.0251.0376 \
            169.254.43518 %31%36%39.254.1.1 [::ffff:169.254.169.254] [64:ff9b::a9fe:a9fe] [fe80::1] [febf::1] \
            [fd00:ec2::254] 100.100.100.200 168.63.129.16 0.0.0.0 [::] 224.0.0.1 [ff02::1] 255.255.255.255";
        for host in hosts.split_whitespace() {
            for networks in [&[][..], &["0.0.0.0/0", "::/0"]] {
                assert_eq!(judge(networks, host), Err(Refused::Reserved), "{host}");
            }
        }
    }

    #[test]
    fn a_list_allows_only_its_networks() {
        let listed = ["10.8.0.0/16", "fd12::/32"];
        for host in ["10.8.3.4", "[::ffff:10.8.3.4]", "[fd12::7]"] {
            assert_eq!(judge(&listed, host), Ok(()), "{host}");
        }
        for host in ["10.9.0.1", "169.253.255.255", "[64:ff9b::a08:304]"] {
            assert_eq!(
                (judge(&[], host), judge(&listed, host)),
                (Ok(()), Err(Refused::Unlisted)),
                "{host}"
            );
        }
    }

    #[test]
    fn loopback_is_refused_unless_it_is_listed_or_allowed() {
        let allowing = AddressRule { networks: vec![], allows_loopback: true };
        for host in ["127.0.0.1", "127.9.9.9", "2130706433", "[::1]", "[::ffff:127.0.0.1]"] {
            for networks in [&[][..], &["10.0.0.0/8"], &["0.0.0.0/0", "::/0"]] {
                assert_eq!(judge(networks, host), Err(Refused::Loopback), "{host}");
            }
            assert_eq!(judge(&["127.0.0.0/8", "::1/128"], host), Ok(()), "{host}");
            assert_eq!(allowing.check_url(&format!("http://{host}").parse().unwrap()), Ok(()));
        }
    }

    #[test]
    fn a_name_keeps_only_its_allowed_addresses() {
        let [good, bad] = ["10.0.0.7:0", "169.254.169.254:0"].map(|one| one.parse().unwrap());
        assert_eq!(AddressRule::default().filter(vec![bad, good]), Ok(vec![good]));
        assert_eq!(AddressRule::default().filter(vec![bad]), Err(Refused::Reserved));
    }
}
