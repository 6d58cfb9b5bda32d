//! What a host shows.

use std::path::PathBuf;

use async_trait::async_trait;
use coppice_engine::{Engine, Status, Vitals, WriteBack};
use coppice_files::protocol::{self, Ask, Failure};
use coppice_network::Message;
use coppice_posix::Refusal;
use hyper::header::CONTENT_LENGTH;
use hyper::{HeaderMap, Method, Request, Response};

use super::survey::Survey;
use super::{Meter, Page, Subject};

pub struct HostSubject {
    engine: Engine,
    directory: PathBuf,
    status: Survey<Status>,
    write_back: Survey<WriteBack>,
}

impl HostSubject {
    pub fn new(engine: Engine, directory: PathBuf) -> Self {
        Self { engine, directory, status: Survey::new(), write_back: Survey::new() }
    }
}

#[async_trait]
impl Subject for HostSubject {
    fn fault(&self) -> Option<&'static str> {
        self.engine.vitals().has_lost_a_task.then_some("a background task has ended")
    }

    fn hindrance(&self) -> Option<&'static str> {
        match self.engine.vitals() {
            Vitals { reaches_catalog: false, .. } => Some("etcd does not answer"),
            Vitals { has_enough_zones: false, .. } => {
                Some("too few zones have a node that answers")
            }
            _ => None,
        }
    }

    async fn describe(&self, page: &mut Page) {
        super::node::describe_disk(&self.directory, page);
        page.gauge("coppice_leader", "1 if this host reclaims, repairs and scrubs.")
            .set(self.engine.is_leader().into());
        describe_vitals(&self.engine.vitals(), page);
        let [first, second] = [(); 2].map(|()| self.engine.clone());
        let (status, write_back) = tokio::join!(
            self.status.latest(async move { first.status().await.ok() }),
            self.write_back.latest(async move { Some(second.write_back().await) }),
        );
        if let Some((status, age)) = status {
            page.gauge("coppice_status_age_seconds", "Since segments and nodes were counted.")
                .fraction(&[], age.as_secs_f64());
            describe_status(&status, page);
        }
        if let Some((backlog, _)) = write_back {
            page.gauge("coppice_write_back_pending_files", "Changes that buckets lack.")
                .set(backlog.pending_files);
            page.gauge("coppice_write_back_pending_bytes", "Data that buckets lack.")
                .set(backlog.pending_bytes);
            page.gauge("coppice_write_back_failing_volumes", "Behind their bucket, with an error.")
                .set(backlog.failing_volumes);
        }
    }
}

fn describe_vitals(vitals: &Vitals, page: &mut Page) {
    page.gauge("coppice_catalog_up", "1 if the catalog answers.")
        .set(vitals.reaches_catalog.into());
    if let Some(bytes) = vitals.spare_bytes {
        page.gauge("coppice_spare_bytes", "What users may still write.").set(bytes);
    }
    for (name, cache) in &vitals.caches {
        let labels = [("cache", *name)];
        page.counter("coppice_cache_hits_total", "Lookups that a cache answered.")
            .labelled(&labels, cache.hits);
        page.counter("coppice_cache_misses_total", "Lookups that went past a cache.")
            .labelled(&labels, cache.misses);
        page.gauge("coppice_cache_bytes", "What a cache holds.").labelled(&labels, cache.bytes);
        page.gauge("coppice_cache_capacity_bytes", "What a cache may hold.")
            .labelled(&labels, cache.capacity_bytes);
    }
}

fn describe_status(status: &Status, page: &mut Page) {
    page.gauge("coppice_segments", "Segments in the catalog.").set(status.segments);
    page.gauge("coppice_short_segments", "Segments with fewer than three readable replicas.")
        .set(status.short_segments);
    for (tier, bytes) in [("hot", status.hot_bytes), ("cold", status.cold_bytes)] {
        page.gauge("coppice_stored_bytes", "One copy of each sealed segment.")
            .labelled(&[("tier", tier)], bytes);
    }
    for (state, is_up) in [("up", true), ("down", false)] {
        let hosts = status.hosts.iter().filter(|host| host.is_up == is_up).count();
        let nodes = status.nodes.iter().filter(|node| node.is_up == is_up).count();
        let labels = [("state", state)];
        page.gauge("coppice_hosts", "The cluster's hosts.").labelled(&labels, hosts as u64);
        page.gauge("coppice_nodes", "The cluster's nodes.").labelled(&labels, nodes as u64);
    }
}

/// Gives what ends the measurement of a mount's call.
pub fn measure_mount(ask: &Ask, body_bytes: usize) -> impl FnOnce(&Message) + use<> {
    let operation = match ask {
        // These wait on purpose.
        Ask::Watch(_) | Ask::AwaitLock { .. } => None,
        Ask::Stream { syncs: true, .. } => Some("flush"),
        Ask::Stream { .. } | Ask::Perform(_) => Some("write"),
        Ask::Read { .. } => Some("read"),
        Ask::Fetch(_) => Some("lookup"),
        _ => Some("other"),
    };
    let begun = operation.map(|operation| Meter::of("mount", operation).begin());
    move |reply| {
        let Some(begun) = begun else { return };
        let is_error = match protocol::verdict(reply) {
            Ok(()) | Err(Failure::NewTenure | Failure::Throttled) => false,
            Err(Failure::Refused(refusal)) => {
                matches!(refusal, Refusal::Damaged | Refusal::NoSpace)
            }
            _ => true,
        };
        begun.end(is_error, body_bytes + reply.body.iter().map(|part| part.len()).sum::<usize>());
    }
}

/// Gives what ends the measurement of an S3 request, when the head of its reply is known.
pub fn measure_s3<A, B>(request: &Request<A>) -> impl FnOnce(&Response<B>) + use<A, B> {
    let length = |headers: &HeaderMap| headers.get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok();
    let operation = match *request.method() {
        Method::GET => "get",
        Method::HEAD => "head",
        Method::PUT => "put",
        Method::POST => "post",
        Method::DELETE => "delete",
        _ => "other",
    };
    let (begun, sent) = (Meter::of("s3", operation).begin(), length(request.headers()));
    move |response| {
        let bytes = if operation == "get" { length(response.headers()) } else { sent };
        let bytes = bytes.filter(|_| response.status().is_success());
        begun.end(response.status().is_server_error(), bytes.unwrap_or(0));
    }
}
