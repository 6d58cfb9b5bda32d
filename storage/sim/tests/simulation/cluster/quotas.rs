use futures::future::join_all;

use super::*;
use crate::quotas::{MIB, assert_near, fill_up, limit, tenant};
use crate::rig::named;

#[test]
fn a_limit_set_on_one_host_binds_a_family_on_both() {
    let cluster = cluster(3);
    cluster.live(async {
        let [first, second] = [cluster.host(0), cluster.host(1)];
        let (_, disk) = create(&first.engine, "disk", 4096).await;
        tenant(&second.engine, "disk").await.branch(&named("disk"), &named("child")).await.unwrap();
        let child = take_over(&second, "child").await;
        limit(&second.engine, "disk", |it| it.space_bytes = Some(4 * MIB)).await;
        wait(2).await;
        assert_near(fill_up(&disk).await, 4 * MIB);
        assert_eq!(fill_up(&child).await, 0);
        disk.write_zeroes(0, 16 * MIB).await.unwrap();
        wait(12).await;
        assert_near(fill_up(&child).await, 4 * MIB);
    });
}

#[test]
fn tokens_that_race_on_two_hosts_make_exactly_as_many_branches_as_they_may() {
    let cluster = cluster(3);
    cluster.live(async {
        let hosts = [cluster.host(0), cluster.host(1)];
        hosts[0].engine.create(&named("disk"), MIB).await.unwrap();
        limit(&hosts[0].engine, "disk", |it| it.branches = Some(7)).await;
        let branch = async |index: usize| {
            let engine = tenant(&hosts[index % 2].engine, "disk").await;
            engine.branch(&named("disk"), &named(&format!("branch-{index}"))).await
        };
        let outcomes = join_all((0..20).map(branch)).await;
        let refusals = outcomes.iter().filter_map(|it| Some(it.as_ref().err()?.kind()));
        assert_eq!(Vec::from_iter(refusals), [coppice_engine::ErrorKind::LimitExceeded; 13]);
    });
}
