//! Where a process listens, and where the others are told to find it.

use std::net::{IpAddr, SocketAddr};

use tokio::net::TcpListener;

use crate::daemon::ServeError;

pub async fn bind(address: &str) -> Result<TcpListener, ServeError> {
    let bound = TcpListener::bind(address.trim()).await;
    bound.map_err(|error| ServeError::Listen(address.to_owned(), error))
}

/// `typed` without a port, or with port 0, takes that of `bound`.
pub fn advertised(bound: SocketAddr, typed: Option<&str>) -> Result<String, ServeError> {
    let address = match typed.map(str::trim) {
        None => bound.to_string(),
        Some(typed) => {
            let (host, port) =
                split(typed).ok_or_else(|| ServeError::Advertise(typed.to_owned()))?;
            format!("{host}:{}", if port == 0 { bound.port() } else { port })
        }
    };
    match address.parse::<SocketAddr>() {
        Ok(parsed) if parsed.ip().is_unspecified() => Err(ServeError::Wildcard(address)),
        _ => Ok(address),
    }
}

/// A host as it stands before a port, and the port or 0.
fn split(typed: &str) -> Option<(String, u16)> {
    let bare = typed.trim_matches(['[', ']']).parse::<IpAddr>().map(|ip| SocketAddr::new(ip, 0));
    match bare.or_else(|_| typed.parse()) {
        Ok(SocketAddr::V4(address)) => Some((address.ip().to_string(), address.port())),
        Ok(SocketAddr::V6(address)) => Some((format!("[{}]", address.ip()), address.port())),
        Err(_) => {
            let (name, port) = typed.split_once(':').unwrap_or((typed, "0"));
            let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
            let is_name = !name.is_empty() && name.chars().all(is_allowed);
            is_name.then(|| name.to_ascii_lowercase()).zip(port.parse().ok())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_advertised_address_is_one_that_others_can_dial() {
        let advertise = |typed| advertised(SocketAddr::from(([0; 4], 7000)), typed).ok();
        for (typed, address) in [
            (" Node-1.example ", "node-1.example:7000"),
            ("node-1:80", "node-1:80"),
            ("10.0.0.1:0", "10.0.0.1:7000"),
            ("fd00::1", "[fd00::1]:7000"),
            ("[fd00::1]:80", "[fd00::1]:80"),
        ] {
            assert_eq!(advertise(Some(typed)).as_deref(), Some(address));
        }
        for typed in ["", "0.0.0.0", "[::]:1", "https://a", "a:b", "a b", "a:70000"] {
            assert_eq!(advertise(Some(typed)), None, "{typed}");
        }
        assert_eq!(advertise(None), None);
    }
}
