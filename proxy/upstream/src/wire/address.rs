//! An upstream's URL.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use reqwest::Url;

/// Without `/v1`, and with nothing secret in it, so that it can be shown anywhere.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address(Url);

impl FromStr for Address {
    type Err = String;

    /// An error does not quote the text, which may hold a password.
    fn from_str(text: &str) -> Result<Self, String> {
        let scheme = if text.contains("://") { "" } else { "http://" };
        let mut url = Url::parse(&format!("{scheme}{}", text.trim()))
            .map_err(|error| format!("must be a URL such as http://127.0.0.1:8001 ({error})"))?;
        if !matches!(url.scheme(), "http" | "https") {
            return Err("must begin with http:// or https://".into());
        }
        if !url.username().is_empty() || url.password().is_some() || url.query().is_some() {
            return Err("may hold no user, password or query; put the upstream's key in BRIM_UPSTREAM_KEY, or in the variable that upstream_key_env names".into());
        }
        let path = url.path().trim_end_matches('/');
        let root = path.strip_suffix("/v1").unwrap_or(path).to_owned();
        url.set_path(&root);
        url.set_fragment(None);
        Ok(Self(url))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.0.as_str().trim_end_matches('/'))
    }
}

impl Address {
    pub fn is_on_this_machine(&self) -> bool {
        let host = self
            .0
            .host_str()
            .unwrap_or_default()
            .trim_matches(['[', ']']);
        host == "localhost"
            || host
                .parse()
                .is_ok_and(|ip: IpAddr| ip.is_loopback() || ip.is_unspecified())
    }

    pub(crate) fn is_encrypted(&self) -> bool {
        self.0.scheme() == "https"
    }
}

#[test]
fn a_url_reads_the_same_however_it_is_typed_and_holds_no_secret() {
    let read = |text: &str| text.parse::<Address>().map(|address| address.to_string());
    for text in [
        "localhost:8001",
        " HTTP://LocalHost:8001/ ",
        "http://localhost:8001/v1",
        "localhost:8001/v1/",
    ] {
        assert_eq!(read(text).as_deref(), Ok("http://localhost:8001"));
    }
    assert_eq!(
        read("https://a.example/llm/v1").as_deref(),
        Ok("https://a.example/llm")
    );
    for text in [
        "http://me:secret@a.example",
        "a.example/v1?key=secret",
        "ftp://secret",
        "http://[secret",
    ] {
        assert!(
            read(text).is_err_and(|error| !error.contains("secret")),
            "{text}"
        );
    }
}
