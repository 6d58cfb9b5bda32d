//! Clients for users' own buckets.
