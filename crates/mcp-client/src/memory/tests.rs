use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::task::yield_now;

use super::*;

const MIB: usize = 1 << 20;
const LIMIT: usize = 256 * MIB;

fn create_shares<const N: usize>() -> (Arc<MemoryBudget>, [Arc<MemoryShare>; N]) {
    let budget = MemoryBudget::new(LIMIT);
    let shares = std::array::from_fn(|_| MemoryShare::new(Arc::clone(&budget)));
    (budget, shares)
}

fn try_reserve_request(share: &Arc<MemoryShare>, size: usize) -> Option<MemoryReservation> {
    let mut reservation = MemoryReservation::new(Arc::clone(share));
    reservation.try_grow(size).ok().map(|()| reservation)
}

/// Returns `None` if the result would wait.
fn try_reserve_result(share: &Arc<MemoryShare>, size: usize) -> Option<MemoryReservation> {
    let mut reservation = MemoryReservation::new(Arc::clone(share));
    reservation.reserve_result(size).now_or_never().map(|()| reservation)
}

#[test]
fn requests_of_a_principal_get_half_of_what_the_others_leave() {
    let (budget, [a, b, c]) = create_shares();
    let fill_share =
        |share| -> Vec<_> { std::iter::from_fn(|| try_reserve_request(share, 8 * MIB)).collect() };
    let reservations = [&a, &b, &c].map(fill_share);
    assert_eq!(reservations.each_ref().map(Vec::len), [16, 8, 4]);
    assert!(try_reserve_request(&a, SMALL_MESSAGE_BYTES).is_some());
    drop(reservations);
    assert_eq!(budget.get_used_bytes(), 0);
}

#[test]
fn copies_do_not_put_a_single_request_over_the_limit() {
    let (budget, [share]) = create_shares();
    let mut reservation = MemoryReservation::new(share);
    reservation.try_grow_request(MIB, 3).unwrap();
    assert_eq!(budget.get_used_bytes(), 3 * MIB);
    reservation.try_grow_request(LIMIT, 3).unwrap();
    assert!(reservation.try_grow_request(LIMIT + 1, 3).is_err());
}

#[tokio::test]
async fn exhausted_budget_admits_one_overdraft_and_each_principals_guarantee() {
    let (_, [a, b, c, d]) = create_shares();
    let _request = try_reserve_request(&a, LIMIT).unwrap();
    let overdraft = try_reserve_result(&b, 64 * MIB).unwrap();
    assert!(try_reserve_result(&c, 2 * MIB).is_none());
    assert!(try_reserve_request(&d, 2 * MIB).is_none());
    assert!(try_reserve_result(&c, MIB).is_some() && try_reserve_request(&d, MIB).is_some());
    drop(overdraft);
    assert!(try_reserve_result(&c, 2 * MIB).is_some());
}

#[tokio::test]
async fn unread_result_delays_only_the_large_results_of_its_principal() {
    let (_, [a, b]) = create_shares();
    let _unread = try_reserve_result(&a, 64 * MIB).unwrap();
    assert!(try_reserve_result(&a, 64 * MIB).is_none());
    assert!(try_reserve_result(&a, 8 * MIB).is_some());
    assert!(try_reserve_result(&b, 64 * MIB).is_some());
}

#[tokio::test(start_paused = true)]
async fn interleaved_results_of_unknown_size_all_finish_within_one_overdraft() {
    let (budget, shares) = create_shares::<12>();
    let read_result = async |index: usize| {
        let mut reservation = MemoryReservation::new(Arc::clone(&shares[index % shares.len()]));
        for mebibytes in 1..=64 - index % 7 {
            reservation.reserve_result(mebibytes * MIB).await;
            let guaranteed_bytes = shares.len() * 2 * MIB;
            assert!(budget.get_used_bytes() <= LIMIT + 64 * MIB + guaranteed_bytes);
            yield_now().await;
        }
    };
    timeout(Duration::from_hours(1), join_all((0..100).map(read_result))).await.unwrap();
    assert_eq!(budget.get_used_bytes(), 0);
    assert_eq!(budget.queue.semaphore.available_permits(), 1);
}
