//! Container images that no tool would make.

use forkd_oci::{Descriptor, Digest, MANIFEST_TYPE, Manifest};
use serde_json::json;

use crate::support::{Scratch, assert_contains, quiet};

#[test]
fn a_layer_that_is_only_declared_makes_no_room_for_a_bomb() {
    let scratch = Scratch::new();
    let add = |media_type: &str, bytes: &[u8]| {
        let digest = Digest::of(bytes);
        scratch.write(&format!("layout/blobs/sha256/{}", digest.hex()), bytes);
        Descriptor::new(media_type, (digest, bytes.len() as u64))
    };
    let layer_type = "application/vnd.oci.image.layer.v1.tar+zstd";
    let bomb = add(layer_type, &scratch.sh("truncate -s 1200M zeros; tar -c zeros | zstd -1"));
    let absent = Descriptor::new(layer_type, (Digest::of(b"absent"), 1 << 30));
    let manifest = Manifest {
        schema_version: 2,
        media_type: MANIFEST_TYPE.into(),
        config: add("application/vnd.oci.image.config.v1+json", b"{}"),
        layers: vec![bomb, absent],
    };
    let entry = add(MANIFEST_TYPE, &serde_json::to_vec(&manifest).unwrap());
    scratch.write("layout/index.json", json!({ "manifests": [entry] }).to_string());

    let name = format!("oci:{}", scratch.path("layout").display());
    assert_contains(scratch.cache.container_root(&name, &quiet).unwrap_err(), "times their stored size");
}
