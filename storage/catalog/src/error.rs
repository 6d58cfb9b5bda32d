use std::sync::Arc;

#[derive(Clone, Debug, thiserror::Error)]
pub enum CatalogError {
    #[error("the disk that holds the catalog is full: free some space on it")]
    NoSpace,
    /// A transaction that fails this way may still have been applied.
    #[error("the catalog is unavailable: {0}")]
    Unavailable(Arc<dyn std::error::Error + Send + Sync>),
    #[error("a record in the catalog's {table} table is damaged")]
    Damaged { table: &'static str },
    #[error(
        "a record in the catalog's {table} table has format {version}, which a newer Coppice \
         wrote: upgrade to open it"
    )]
    NewerFormat { table: &'static str, version: u8 },
}

impl CatalogError {
    pub fn unavailable(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Unavailable(cause.into().into())
    }
}
