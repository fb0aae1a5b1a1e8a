//! The public gRPC API, generated from `brim/v1/inference.proto`.

pub use prost;

tonic::include_proto!("brim.v1");

/// For the reflection service.
pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");

/// The private service between a proxy and its engine.
#[allow(clippy::large_enum_variant, reason = "a response is not kept")]
pub mod engine {
    tonic::include_proto!("brim.engine");
}
