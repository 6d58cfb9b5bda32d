use std::ops::Range;

use async_trait::async_trait;

use crate::CatalogError;

/// A key and its value.
pub type Row = (Vec<u8>, Vec<u8>);

/// Some consecutive keys. Its start is below its end.
pub type Span = Range<Vec<u8>>;

/// Changes that are applied together, and only if every condition holds. `None` means absent.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Transaction {
    pub conditions: Vec<(Vec<u8>, Option<Vec<u8>>)>,
    pub changes: Vec<(Vec<u8>, Option<Vec<u8>>)>,
}

impl Transaction {
    pub fn and(mut self, other: Self) -> Self {
        self.conditions.extend(other.conditions);
        self.changes.extend(other.changes);
        self
    }
}

impl FromIterator<Self> for Transaction {
    fn from_iter<I: IntoIterator<Item = Self>>(parts: I) -> Self {
        parts.into_iter().fold(Self::default(), Self::and)
    }
}

/// The engine's seam to its catalog. Every call is linearizable and sees only durable state.
#[async_trait]
pub trait Store: Send + Sync + 'static {
    async fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>, CatalogError>;

    /// The rows under each prefix, in key order, all as of one moment.
    async fn scan(&self, prefixes: Vec<Vec<u8>>) -> Result<Vec<Vec<Row>>, CatalogError>;

    /// The first `rows_max` rows, at least one, of each of a few spans, all as of one moment.
    async fn page(&self, spans: Vec<Span>, rows_max: usize) -> Result<Vec<Vec<Row>>, CatalogError>;

    /// Returns false, having changed nothing, if a condition does not hold.
    async fn commit(&self, transaction: Transaction) -> Result<bool, CatalogError>;

    /// Differs from an earlier answer if anything may have changed since.
    async fn revision(&self) -> Result<u64, CatalogError>;
}
