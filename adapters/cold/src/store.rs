use std::sync::Arc;

use coppice_runtime::Runtime;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};

use crate::error::to_io;
use crate::{ColdDisk, ColdError, Environment, backend};

/// A path in a bucket, or a mounted directory, that was seen to work.
#[derive(Clone)]
pub struct ColdStore {
    objects: Arc<dyn ObjectStore>,
    root: Path,
    runtime: Runtime,
}

impl ColdStore {
    /// Takes credentials, region and endpoint from the process's environment.
    pub async fn connect(url: &str, runtime: Runtime) -> Result<Self, ColdError> {
        let variables = std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        Self::connect_with(url, &variables.collect(), runtime).await
    }

    /// Proves its access with a small object, which it deletes again.
    pub async fn connect_with(
        url: &str,
        environment: &Environment,
        runtime: Runtime,
    ) -> Result<Self, ColdError> {
        let (objects, root) = backend::open(url, environment)?;
        let store = Self { objects, root, runtime };
        match store.runtime.complete(store.clone().check_access()).await {
            Ok(()) => Ok(store),
            Err(error) => Err(ColdError::NoAccess { url: url.to_owned(), cause: to_io(error) }),
        }
    }

    /// The files under one more path element.
    pub fn disk(&self, subdirectory: &str) -> ColdDisk {
        let directory = self.root.clone().join(subdirectory);
        ColdDisk { objects: self.objects.clone(), directory, runtime: self.runtime.clone() }
    }

    async fn check_access(self) -> object_store::Result<()> {
        let number = u64::from_le_bytes(self.runtime.random_bytes());
        let path = self.root.clone().join(format!("access-check-{number:016x}"));
        self.objects.put(&path, "coppice".into()).await?;
        let read = async {
            self.objects.get_range(&path, 0..1).await?;
            self.objects.list_with_delimiter(Some(&self.root.clone().join("access-check"))).await
        };
        let read = read.await;
        self.objects.delete(&path).await?;
        read.map(drop)
    }
}
