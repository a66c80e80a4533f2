//! An approval request's outcome stays visible for 30 days, and the lists stay current and cheap.

use std::collections::BTreeSet;
use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use futures_util::future::join_all;
use mcpizer_gateway::ReviewDecision::{Approve, Deny};
use mcpizer_gateway::{ApprovalList, ApprovalStatus, ReviewResult, delete_approvals};
use mcpizer_test_stores::{FaultTiming, TestStore, on_each_store};
use serde_json::json;

use super::fixture::{PAY, Replica, TestFixture, wait_until};

on_each_store!(
    async outcomes_are_explained_and_deleted_after_thirty_days,
    queue_follows_changes_of_other_replicas_and_offboarding,
);

impl Replica {
    /// Returns the status of each request in `list`, page by page, as `name` sees it.
    async fn list_pages(&self, name: &str, list: ApprovalList) -> Vec<Vec<(String, &'static str)>> {
        let viewer = self.authenticate_caller(name).await;
        let (mut pages, mut cursor) = (Vec::new(), None::<String>);
        loop {
            let page = self.gateway.approvals().list_requests(&viewer, list, cursor.as_deref());
            let page = page.await.unwrap();
            let requests = page.requests.into_iter();
            pages.push(requests.map(|request| (request.link, request.status.as_str())).collect());
            cursor = page.next_cursor;
            if cursor.is_none() {
                return pages;
            }
        }
    }

    async fn count_waiting(&self, name: &str) -> usize {
        self.gateway.approvals().count_waiting(&self.authenticate_caller(name).await).await.unwrap()
    }

    async fn request_approval(&self, number: usize) -> String {
        let response = self.call_tool(PAY, "", &json!({"n": number}).to_string()).await;
        response.expect_approval_id().to_owned()
    }
}

async fn outcomes_are_explained_and_deleted_after_thirty_days(store: &TestStore) {
    let fixture = TestFixture::new();
    let replica = fixture.start_replica(store.open());
    let mut links = Vec::new();
    for (number, decision) in [Some(Approve), Some(Deny), None].into_iter().enumerate() {
        links.push(replica.request_approval(number).await);
        if let Some(decision) = decision {
            let result = replica.review_request("bo", &links[number], decision).await;
            assert_eq!(result, ReviewResult::Recorded);
        }
        fixture.advance_clock(Duration::from_mins(20));
    }
    assert_eq!(replica.call_tool(PAY, "", r#"{"n":1}"#).await.get_code(), "approval_denied");

    // A new replica sweeps at its first request.
    fixture.advance_clock(Duration::from_hours(29 * 24));
    let sweeper = fixture.start_replica(store.open());
    sweeper.request_approval(3).await;
    wait_until(async || store.dump_records().matches("mcp_approval_history/").count() == 3).await;
    wait_until(async || sweeper.list_audit_values("approval", "outcome").len() == 3).await;
    assert_eq!(
        sweeper.list_audit_values("approval", "outcome"),
        ["requested", "expired", "expired"]
    );
    let expected: Vec<_> =
        links.iter().cloned().zip(["unused", "denied", "expired"]).rev().collect();
    assert_eq!(replica.list_pages("bo", ApprovalList::History).await.concat(), expected);
    assert_eq!(replica.list_pages("ana", ApprovalList::Own).await.concat()[1..], expected);
    assert_eq!(replica.list_pages("cy", ApprovalList::History).await.concat(), []);

    let bo = replica.authenticate_caller("bo").await;
    let get_request =
        async || replica.gateway.approvals().get_request(&bo, &links[0]).await.unwrap();
    let (summary, arguments) = get_request().await.unwrap();
    assert_eq!(
        (summary.status, arguments),
        (ApprovalStatus::Unused("bo:bo".into()), Some(r#"{"n":0}"#.into()))
    );
    for (number, explanation) in
        ["was not used: it expired", "has denied an earlier request", "expired without a decision"]
            .into_iter()
            .enumerate()
    {
        let retry = replica.call_tool(PAY, "", &json!({"n": number}).to_string()).await;
        assert!(retry.0.to_string().contains(explanation), "{retry:?}");
        assert_ne!(retry.expect_approval_id(), links[number]);
    }

    fixture.advance_clock(Duration::from_hours(2 * 24));
    assert!(get_request().await.is_none());
    fixture.start_replica(store.open()).request_approval(4).await;
    wait_until(async || links.iter().all(|link| !store.dump_records().contains(link))).await;
    assert_eq!(fixture.count_upstream_calls(), 0);
}

async fn queue_follows_changes_of_other_replicas_and_offboarding(store: &TestStore) {
    let fixture = TestFixture::new();
    let [reader, writer] = [(); 2].map(|()| fixture.start_replica(store.open()));
    assert_eq!(reader.count_waiting("bo").await, 0);
    let links = [writer.request_approval(0).await, writer.request_approval(1).await];
    for (name, expected) in [("bo", 2), ("ana", 0), ("cy", 0)] {
        assert_eq!(reader.count_waiting(name).await, expected, "{name}");
    }
    assert_eq!(writer.review_request("bo", &links[0], Approve).await, ReviewResult::Recorded);
    assert_eq!(
        reader.list_pages("bo", ApprovalList::Waiting).await,
        [[(links[1].clone(), "waiting")]]
    );

    // The second identical call moves the used approval to the history.
    writer.call_tool(PAY, "", r#"{"n":0}"#).await.expect_text();
    writer.request_approval(0).await;
    assert_eq!(writer.review_request("bo", &links[0], Approve).await, ReviewResult::Recorded);
    assert_eq!(reader.count_waiting("bo").await, 2);

    assert_eq!(delete_approvals(&store.open(), "ana:ana").await.unwrap(), 3);
    assert_eq!(reader.count_waiting("bo").await, 0);
    let dump = store.dump_records();
    assert!(
        !dump.contains("mcp_approval_history") && !dump.contains("mcp_approval_index"),
        "{dump}"
    );
}

#[tokio::test]
async fn lists_are_paged_and_their_reads_do_not_grow_with_the_store() {
    let (store, fixture) = (TestStore::start_sqlite(), TestFixture::new());
    let replica = fixture.start_replica(store.open());
    let links = join_all((0..250).map(|number| replica.request_approval(number))).await;
    let reviews = links[..150].iter().map(|link| replica.review_request("bo", link, Deny));
    assert!(join_all(reviews).await.iter().all(|result| *result == ReviewResult::Recorded));

    for (list, expected_links, page_size) in
        [(ApprovalList::Waiting, &links[150..], 50), (ApprovalList::History, &links[..150], 25)]
    {
        let pages = replica.list_pages("bo", list).await;
        assert!(pages.iter().all(|page| page.len() == page_size));
        let listed: Vec<_> = pages.iter().flatten().map(|(link, _)| link).collect();
        assert_eq!(listed.len(), expected_links.len());
        assert_eq!(BTreeSet::from_iter(listed), BTreeSet::from_iter(expected_links));
    }

    // A page of the queue lists the recent changes and reads no request, whoever views it.
    for (name, expected_count) in [("bo", 50), ("ana", 0), ("cy", 0)] {
        let viewer = replica.authenticate_caller(name).await;
        let previous_count = replica.faults.get_operation_count();
        let page = replica.gateway.approvals().list_requests(&viewer, ApprovalList::Waiting, None);
        assert_eq!(page.await.unwrap().requests.len(), expected_count);
        assert!(replica.faults.get_operation_count() <= previous_count + 1, "{name}");
    }

    // The badge takes one operation of the store, and a page of the history two.
    let bo = replica.authenticate_caller("bo").await;
    let approvals = replica.gateway.approvals();
    replica.faults.fail_from(3, FaultTiming::Before);
    assert_eq!(approvals.count_waiting(&bo).await.unwrap(), 100);
    approvals.list_requests(&bo, ApprovalList::History, None).await.unwrap();
    approvals.count_waiting(&bo).await.unwrap_err();
}

#[tokio::test]
async fn history_omits_arguments_beyond_half_of_the_quota() {
    let store = TestStore::start_sqlite();
    let fixture = TestFixture { quota_bytes: 20_000, ..TestFixture::new() };
    let replica = fixture.start_replica(store.open());
    let arguments = json!({"text": "x".repeat(4000)}).to_string();
    let mut links = Vec::new();
    for _ in 0..3 {
        links.push(replica.call_tool(PAY, "", &arguments).await.expect_approval_id().to_owned());
        fixture.advance_clock(Duration::from_hours(24));
    }
    let ana = replica.authenticate_caller("ana").await;
    for (link, expected) in links.iter().zip([Some(&arguments), None]) {
        let request = replica.gateway.approvals().get_request(&ana, link).await;
        let (summary, retained) = request.unwrap().unwrap();
        assert_eq!((summary.status, retained.as_ref()), (ApprovalStatus::Expired, expected));
    }
}

#[tokio::test]
async fn decision_is_audited_once_if_its_request_is_dropped_at_any_poll() {
    let (store, fixture) = (TestStore::start_sqlite(), TestFixture::new());
    let replica = fixture.start_replica(store.open());
    for poll_count in 1..=8 {
        let link = replica.request_approval(poll_count).await;
        {
            let mut review = pin!(replica.review_request("bo", &link, Approve));
            let mut remaining_polls = poll_count;
            poll_fn(|context| {
                remaining_polls -= 1;
                match review.as_mut().poll(context) {
                    Poll::Pending if remaining_polls > 0 => Poll::Pending,
                    _ => Poll::Ready(()),
                }
            })
            .await;
        }
        assert_eq!(replica.review_request("bo", &link, Approve).await, ReviewResult::Recorded);
        let count_records = || replica.list_audit_values("approval", "outcome").len();
        wait_until(async || count_records() >= 2 * poll_count).await;
        assert_eq!(count_records(), 2 * poll_count);
    }
}
