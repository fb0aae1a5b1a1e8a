//! The hub's ETag is a hash: SHA-256 for a file in LFS, and git's SHA-1 of the blob for any other.

use std::fs::File;
use std::io::{BufRead, BufReader, Result};
use std::path::Path;

use aws_lc_rs::digest::{Algorithm, Context, SHA1_FOR_LEGACY_USE_ONLY as SHA1, SHA256};

fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|c| matches!(c, b'0'..=b'9' | b'a'..=b'f'))
}

pub fn is_sha1(text: &str) -> bool {
    is_hex(text, 40)
}

pub fn is_sha256(text: &str) -> bool {
    is_hex(text, 64)
}

/// A mirror's ETag may be none.
pub fn is_hash(etag: &str) -> bool {
    is_sha1(etag) || is_sha256(etag)
}

fn of_file(algorithm: &'static Algorithm, prefix: &str, path: &Path) -> Result<String> {
    let (mut hash, mut file) = (
        Context::new(algorithm),
        BufReader::with_capacity(256 << 10, File::open(path)?),
    );
    hash.update(prefix.as_bytes());
    while let bytes @ [_, ..] = file.fill_buf()? {
        hash.update(bytes);
        let read = bytes.len();
        file.consume(read);
    }
    Ok(hex::encode(hash.finish()))
}

pub fn sha256(path: &Path) -> Result<String> {
    of_file(&SHA256, "", path)
}

pub fn sha256_of_text(text: &str) -> String {
    hex::encode(aws_lc_rs::digest::digest(&SHA256, text.as_bytes()))
}

/// Any content matches an ETag that is no hash.
pub fn matches(path: &Path, etag: &str) -> Result<bool> {
    if is_sha1(etag) {
        // A mirror that keeps no git repository may hash the content alone.
        let git_header = format!("blob {}\0", path.metadata()?.len());
        return Ok(of_file(&SHA1, &git_header, path)? == etag || of_file(&SHA1, "", path)? == etag);
    }
    Ok(!is_sha256(etag) || sha256(path)? == etag)
}
