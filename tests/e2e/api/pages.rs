//! Listings in pages, by way of the client library.

use coppice_client::api::{
    Code, CreateRequest, DeleteRequest, Page, Paging, TokenRequest, VolumeName,
};
use coppice_client::{Client, ClientError, Remote};

use crate::support::{Cluster, Host};
use crate::tcp::TcpHost;

/// Also checks that no page is longer than `limit`.
async fn walk<T>(
    limit: usize,
    mut page: impl AsyncFnMut(&Paging) -> Result<Page<T>, ClientError>,
) -> Vec<T> {
    let (mut all, mut paging) = (Vec::new(), Paging { limit: Some(limit), cursor: None });
    loop {
        let Page { items, next } = page(&paging).await.unwrap();
        assert!(items.len() <= limit);
        all.extend(items);
        if next.is_none() {
            return all;
        }
        paging.cursor = next;
    }
}

/// Returns the references in the order of pages.
async fn fill(client: &mut Client) -> Vec<String> {
    let mut made = Vec::new();
    for (name, checkpoints) in [("yew", 0), ("oak", 5), ("elm", 0), ("ash", 1), ("fir", 3)] {
        let volume: VolumeName = name.parse().unwrap();
        client.create(CreateRequest::block(volume.clone(), 4096)).await.unwrap();
        for number in (0..checkpoints).rev() {
            client.checkpoint(&volume, format!("v1.{number}").parse().unwrap()).await.unwrap();
        }
        made.push(name.to_owned());
        made.extend((0..checkpoints).map(|number| format!("{name}@v1.{number}")));
    }
    made
}

async fn check_pages(host: &TcpHost) {
    let mut client = Client::connect(host.data()).await.unwrap();
    let made = fill(&mut client).await;
    let attached = ["oak", "oak@v1.3", "fir"];
    attached.iter().for_each(|reference| drop(host.attach_nbd(reference)));
    let (_, token) = host.token(&["oak"]);
    let remote = Remote::new(&host.url("https"), &token, Some(&host.path("ca-cert.pem"))).unwrap();
    let mut tenant = Client::connect_remote(remote).await.unwrap();
    for limit in [1, 2, 3, 5, 13, 14, 1000] {
        for (client, expected) in [(&mut client, &made[..]), (&mut tenant, &made[1..7])] {
            let found = walk(limit, async |paging| client.list_page(paging).await).await;
            assert_eq!(found.len(), expected.len(), "limit {limit}");
            for (volume, name) in found.iter().zip(expected) {
                assert_eq!(&volume.description.reference.to_string(), name);
                assert_eq!(volume.attachments.len(), usize::from(attached.contains(&&**name)));
            }
        }
    }
    // The command and the plain route give one order, which is by name.
    let whole = host.api().get("/v1/volumes");
    assert_eq!((&host.json(&["list"]), &whole[0]["reference"]), (&whole, &"ash".into()));
    // An admin's cursor leads a volume's token to nothing else.
    for (limit, count) in [(1, 6), (8, 0)] {
        let first = client.list_page(&Paging { limit: Some(limit), cursor: None }).await.unwrap();
        let rest = tenant.list_page(&Paging { limit: None, cursor: first.next }).await.unwrap();
        assert_eq!((rest.items.len(), rest.next), (count, None));
    }

    for _ in 0..6 {
        client.create_token(TokenRequest { admin: true, ..Default::default() }).await.unwrap();
    }
    let mut ids = Vec::from_iter(client.tokens().await.unwrap().into_iter().map(|it| it.id));
    ids.sort();
    let paged = walk(2, async |paging| client.tokens_page(paging).await).await;
    assert_eq!((Vec::from_iter(paged.into_iter().map(|it| it.id)), 7), (ids.clone(), ids.len()));
    assert!(walk(2, async |paging| client.sandboxes_page(true, paging).await).await.is_empty());
}

#[tokio::test]
async fn pages_of_any_length_give_each_item_once() {
    check_pages(&TcpHost::start()).await;
}

#[tokio::test]
async fn pages_are_the_same_in_a_cluster() {
    let cluster = Cluster::start();
    check_pages(&TcpHost::join(&cluster, &[])).await;
}

#[tokio::test]
async fn a_cursor_outlasts_what_it_names_and_a_restart() {
    let mut host = Host::start();
    let mut client = Client::connect(host.data()).await.unwrap();
    let made = fill(&mut client).await;
    let first = client.list_page(&Paging { limit: Some(3), cursor: None }).await.unwrap();
    let all = DeleteRequest { with_checkpoints: true, ..Default::default() };
    client.delete(&"oak".parse().unwrap(), all).await.unwrap();
    host.restart();
    let mut client = Client::connect(host.data()).await.unwrap();
    let rest = client.list_page(&Paging { limit: None, cursor: first.next }).await.unwrap().items;
    assert_eq!(
        Vec::from_iter(rest.iter().map(|it| it.description.reference.to_string())),
        made[7..]
    );

    for (limit, cursor) in [(0, "1"), (1001, "1"), (1, ""), (1, "one"), (1, "1.a/b")] {
        let paging = Paging { limit: Some(limit), cursor: Some(cursor.into()) };
        assert_eq!(client.list_page(&paging).await.unwrap_err().code(), Some(Code::Invalid));
    }
    let last = Paging { limit: None, cursor: Some(u64::MAX.to_string()) };
    assert!(client.list_page(&last).await.unwrap().items.is_empty());
}

#[tokio::test]
async fn list_follows_pages() {
    let host = Host::start();
    let mut client = Client::connect(host.data()).await.unwrap();
    for number in 0..1005 {
        let name = format!("disk-{number}").parse().unwrap();
        client.create(CreateRequest::block(name, 512)).await.unwrap();
    }
    assert_eq!(host.names().len(), 1005);
    assert_eq!(host.json(&["list"]), host.api().get("/v1/volumes"));
}
