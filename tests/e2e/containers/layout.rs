//! Writes OCI layouts blob by blob, for the images that no tool would build.

use std::fs;
use std::path::PathBuf;

use aws_lc_rs::digest::{SHA256, digest};
use serde_json::{Value, json};

use crate::support::Host;

const TYPES: &str = "application/vnd.oci.image";

pub struct Layout<'a> {
    host: &'a Host,
    path: PathBuf,
}

pub fn digest_of(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(digest(&SHA256, bytes)))
}

impl<'a> Layout<'a> {
    pub fn new(host: &'a Host, name: &str) -> Self {
        let path = host.path(name);
        fs::create_dir_all(path.join("blobs/sha256")).unwrap();
        fs::write(path.join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#).unwrap();
        Self { host, path }
    }

    pub fn path_of(&self, descriptor: &Value) -> PathBuf {
        self.path.join("blobs").join(descriptor["digest"].as_str().unwrap().replace(':', "/"))
    }

    pub fn read(&self, descriptor: &Value) -> Value {
        serde_json::from_slice(&fs::read(self.path_of(descriptor)).unwrap()).unwrap()
    }

    pub fn blob(&self, kind: &str, bytes: &[u8]) -> Value {
        let media_type = format!("{TYPES}.{kind}");
        let descriptor =
            json!({"mediaType": media_type, "digest": digest_of(bytes), "size": bytes.len()});
        fs::write(self.path_of(&descriptor), bytes).unwrap();
        descriptor
    }

    pub fn document(&self, kind: &str, mut document: Value) -> Value {
        let kind = format!("{kind}.v1+json");
        document["schemaVersion"] = 2.into();
        document["mediaType"] = format!("{TYPES}.{kind}").into();
        self.blob(&kind, document.to_string().as_bytes())
    }

    /// Each script runs in an empty directory, and prints a layer.
    pub fn image(&self, mut config: Value, scripts: &[&str]) -> Value {
        let layer = |script: &&str| {
            self.host.shell(&format!("rm -rf work; mkdir work; cd work; ({script}) > ../layer"));
            self.blob("layer.v1.tar", &fs::read(self.host.path("layer")).unwrap())
        };
        let layers: Vec<_> = scripts.iter().map(layer).collect();
        let diff_ids: Vec<_> = layers.iter().map(|layer| &layer["digest"]).collect();
        config["rootfs"] = json!({"type": "layers", "diff_ids": diff_ids});
        let config = self.blob("config.v1+json", config.to_string().as_bytes());
        self.document("manifest", json!({"config": config, "layers": layers}))
    }

    /// An index whose images each hold their platform's name in `/which`.
    pub fn for_platforms(&self, platforms: &[&str]) -> Value {
        let image = |name: &&str| {
            let parts = ["os", "architecture", "variant"].into_iter().zip(name.split('/'));
            let platform = Value::from_iter(parts);
            let script = format!("printf {name} > which; tar -c which");
            let mut image = self.image(platform.clone(), &[&script]);
            image["platform"] = platform;
            image
        };
        self.document("index", json!({"manifests": Vec::from_iter(platforms.iter().map(image))}))
    }

    pub fn publish(&self, images: &[(&str, &Value)]) {
        let tagged = images.iter().map(|&(tag, descriptor)| {
            let mut descriptor = descriptor.clone();
            descriptor["annotations"] = json!({"org.opencontainers.image.ref.name": tag});
            descriptor
        });
        let index = json!({"schemaVersion": 2, "manifests": Vec::from_iter(tagged)});
        fs::write(self.path.join("index.json"), index.to_string()).unwrap();
    }
}
