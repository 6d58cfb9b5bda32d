#![cfg(test)]

mod annex;
mod boots;
mod buckets;
mod cleaner;
mod cluster;
mod cost;
mod damage;
mod files;
mod formats;
mod keys;
mod memory;
mod objects;
mod quotas;
mod recovery;
mod rig;
mod seeds;
