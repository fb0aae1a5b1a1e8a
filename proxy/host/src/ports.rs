//! The ports that a server listens on.

use anyhow::{Context, Result};
use brim_gateway::Listeners;
use tokio::net::TcpListener;

const BACKLOG: i32 = 4096;

pub fn listen(http: &str, grpc: &str, admin: Option<&str>) -> Result<Listeners> {
    Ok(Listeners {
        http: bind(http, "--http")?,
        grpc: bind(grpc, "--grpc")?,
        admin: admin.map(|admin| bind(admin, "--admin")).transpose()?,
    })
}

pub fn bind(address: &str, flag: &str) -> Result<TcpListener> {
    let bind = || {
        let listener = std::net::TcpListener::bind(address)?;
        listener.set_nonblocking(true)?;
        // The usual 128 would make the rest of a burst of connections wait a second to try again.
        socket2::SockRef::from(&listener).listen(BACKLOG)?;
        TcpListener::from_std(listener)
    };
    bind().with_context(|| format!("can't listen on {address}; give another host:port with {flag}"))
}
