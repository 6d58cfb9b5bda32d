//! The `--monitor` port, as curl sees it.

use std::fs;
use std::process::Command;

use coppice_testbed::{Minio, Proxy, unused_address};
use rustix::process::Signal;
use tempfile::NamedTempFile;

use crate::support::{self, Cluster, Host, MIB, S3_ARGUMENT, assert_contains, noise, wait_until};

const TOKEN: &str = "a-token-for-the-scraper";

struct Port {
    address: String,
    arguments: [String; 2],
    _token: NamedTempFile,
}

impl Port {
    fn new() -> Self {
        let address = unused_address().unwrap().to_string();
        let token = NamedTempFile::new().unwrap();
        fs::write(&token, format!("\u{feff}{TOKEN}\r\n")).unwrap();
        let arguments = [
            format!("--monitor={address}"),
            format!("--monitor-token-file={}", token.path().display()),
        ];
        Self { address, arguments, _token: token }
    }

    fn arguments<'a>(&'a self, more: &[&'a str]) -> Vec<&'a str> {
        [&self.arguments.each_ref().map(String::as_str), more].concat()
    }

    /// The body, and then the status.
    fn get(&self, path: &str, token: &str) -> String {
        curl(&format!("http://{}{path}", self.address), &["--oauth2-bearer", token])
    }

    #[track_caller]
    fn value(&self, series: &str) -> f64 {
        let page = self.get("/metrics", TOKEN);
        let value = page.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
        value.unwrap_or_else(|| panic!("no {series} in {page}")).parse().unwrap()
    }

    #[track_caller]
    fn of(&self, name: &str, front_end: &str, operation: &str) -> f64 {
        self.value(&format!(r#"coppice_{name}{{front_end="{front_end}",operation="{operation}"}}"#))
    }
}

fn curl(url: &str, options: &[&str]) -> String {
    let mut curl = Command::new("curl");
    curl.args(["-sS", "--noproxy", "*", "-w", "%{http_code}", url]).args(options);
    support::run(&mut curl)
}

#[test]
fn requests_are_counted_by_front_end_and_never_by_volume() {
    let port = Port::new();
    let host = Host::start_with(&port.arguments(&[S3_ARGUMENT]));
    let mut disk = host.create("secret-name", "8M");
    for index in 0..40 {
        disk.write(index * 4096, &noise(index, 4096)).unwrap();
    }
    disk.flush().unwrap();
    host.run(&["gc"]);
    (0..40).for_each(|index| drop(disk.read(index * 4096, 512).unwrap()));
    assert_eq!(port.of("requests_total", "nbd", "write"), 40.0);
    assert_eq!(port.of("request_bytes_total", "nbd", "read"), 40.0 * 512.0);
    assert!((1.0..40.0).contains(&port.of("request_duration_seconds_count", "nbd", "read")));
    assert_eq!(port.of("request_duration_seconds_count", "nbd", "flush"), 1.0);
    assert!(port.value(r#"coppice_cache_hits_total{cache="tree"}"#) >= 40.0);
    assert!(port.value(r#"coppice_cache_bytes{cache="tree"}"#) > 0.0);

    let _mount = host.mounted(["a"]);
    host.shell("echo text >a/file; sync a/file");
    host.s3().connect().ok("GET /vol/file", b"");
    assert!(port.of("requests_total", "mount", "flush") >= 1.0);
    assert_eq!(port.of("request_errors_total", "mount", "flush"), 0.0);
    assert_eq!(port.of("request_bytes_total", "s3", "get"), 5.0);
    assert_eq!(port.of("requests_total", "api", "gc"), 1.0);

    let descriptors = fs::read_dir(format!("/proc/{}/fd", host.pid())).unwrap().count() as f64;
    assert!((port.value("process_open_fds") - descriptors).abs() < 10.0);
    assert!(port.value("process_resident_memory_bytes") > MIB as f64);
    assert!(!port.get("/metrics", TOKEN).contains("secret-name"));
}

#[test]
fn only_the_monitors_token_opens_the_metrics_and_it_opens_nothing_else() {
    let (port, listen) = (Port::new(), unused_address().unwrap().to_string());
    let host = Host::start_with(&port.arguments(&["--listen", &listen]));
    let admin = host.json(&["token", "create", "--admin"]);
    for token in ["", "wrong", &TOKEN[1..], admin["token"].as_str().unwrap()] {
        assert!(port.get("/metrics", token).ends_with("\n401"));
    }
    assert!(
        curl(&format!("http://{listen}/v1/status"), &["--oauth2-bearer", TOKEN]).ends_with("401")
    );
    assert_eq!(curl(&format!("http://{}/healthz", port.address), &[]), "ok\n200");
    assert_eq!(curl(&format!("http://{}/readyz", port.address), &[]), "ok\n200");

    assert_contains(&host.fail(&["serve", "--monitor=127.0.0.1:0"]), "--monitor-token-file");
    assert_contains(&host.fail(&["serve", "--monitor=0.0.0.0:0", &port.arguments[1]]), "needs TLS");
    fs::write(host.path("short"), "\n").unwrap();
    let short = ["serve", "--monitor=127.0.0.1:0", "--monitor-token-file=short"];
    assert_contains(&host.fail(&short), "at least 16");
}

#[test]
fn readiness_follows_etcd_and_the_zones_while_scrapes_go_on() {
    let (mut cluster, port, node) = (Cluster::empty(), Port::new(), Port::new());
    let host = cluster.host_with(&port.arguments(&[]));
    let wait_for =
        |verdict: &str| wait_until(verdict, || port.get("/readyz", TOKEN).contains(verdict));
    wait_for("too few zones");
    assert_eq!(port.get("/readyz", "wrong"), "not ok\n503");
    cluster.add_node_with("a", &node.arguments(&[]));
    cluster.add_node("b");
    cluster.add_node("c");
    wait_for("200");

    let mut disk = host.create("disk", "8M");
    cluster.nodes[2].kill();
    disk.write_fua(0, &noise(1, 4096)).unwrap();
    wait_until("repair has a backlog", || port.value("coppice_short_segments") > 0.0);
    assert_eq!(port.value(r#"coppice_nodes{state="down"}"#), 1.0);
    assert!(node.of("request_bytes_total", "replica", "append") >= 4096.0);
    assert!(node.value("coppice_disk_available_bytes") > 0.0);
    let secure =
        format!("https://node.coppice.invalid:{}/readyz", node.address.rsplit(':').next().unwrap());
    let (authority, route) = (cluster.secrets().join("ca.crt"), format!("::{}", node.address));
    assert_eq!(
        curl(&secure, &["--cacert", authority.to_str().unwrap(), "--connect-to", &route]),
        "ok\n200"
    );
    wait_for("200");
    cluster.nodes[1].kill();
    wait_for("too few zones");
    cluster.nodes[1].restart();

    cluster.etcd.process.freeze().unwrap();
    wait_for("etcd does not answer");
    assert_eq!(port.value("coppice_catalog_up"), 0.0);
    assert!(port.value("coppice_status_age_seconds") > 1.0);
    assert_eq!([port.get("/healthz", ""), node.get("/readyz", "")], ["ok\n200"; 2]);
    // It cannot finish before etcd is back.
    host.signal(Signal::TERM);
    wait_for("stopping");
}

#[test]
fn the_write_back_backlog_shows_while_a_bucket_is_away() {
    let (port, minio) = (Port::new(), Minio::start().unwrap());
    let (host, proxy) =
        (Host::start_with(&port.arguments(&[])), Proxy::start(minio.address()).unwrap());
    let mut create = host.command(&["create", "data", "--bucket=s3://bucket/data"]);
    support::run(create.envs(Minio::environment(proxy.address())));
    let _mount = host.mount("data", "m", &[]);
    host.shell("ls m");
    proxy.set_stalled(true);
    host.shell("echo text >m/file; sync m/file");
    wait_until("the backlog shows", || port.value("coppice_write_back_pending_files") >= 1.0);
    proxy.set_stalled(false);
    wait_until("the backlog goes", || port.value("coppice_write_back_pending_files") == 0.0);
}

#[test]
fn audit_lines_come_out_at_every_level_but_off() {
    for (level, is_audited) in [("error", true), ("off", false)] {
        let host = Host::start_with(&["--log-format=json", "--log", level]);
        host.run(&["create", "disk", "--size=1M"]);
        let log = host.log();
        let mut lines =
            log.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
        assert!(lines.all(|line| line["target"] == "audit"), "{log}");
        assert_eq!(log.contains("disk"), is_audited, "{log}");
    }
}
