use std::path::PathBuf;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=brim");
    let mut compiler = protox::Compiler::new(["."])?;
    compiler
        .include_source_info(true)
        .open_file("brim/v1/inference.proto")?;
    let out = PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(
        out.join("descriptors.bin"),
        compiler.encode_file_descriptor_set(),
    )?;
    // After the descriptors, so that reflection shows only the public API.
    compiler.open_file("brim/engine/engine.proto")?;
    tonic_prost_build::configure().compile_fds(compiler.file_descriptor_set())?;
    Ok(())
}
