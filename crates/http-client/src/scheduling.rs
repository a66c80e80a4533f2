//! Batching of system calls across concurrent tasks.

use std::cell::Cell;
use std::future::poll_fn;
use std::task::Poll;

/// After this many consecutive yields that let no other task reach one, yields are skipped.
const MAX_UNCONTENDED_YIELDS: u32 = 8;
/// How many yields are then skipped, before one tests again whether other tasks are ready.
const SKIPPED_YIELDS: u32 = 30;

thread_local! {
    static HISTORY: Cell<YieldHistory> =
        const { Cell::new(YieldHistory { sequence: 0, uncontended_count: 0, skip_count: 0 }) };
}

#[derive(Clone, Copy)]
struct YieldHistory {
    /// The number of yields that were requested on this thread.
    sequence: u32,
    uncontended_count: u32,
    skip_count: u32,
}

/// Lets the tasks that are ready run first. Await it before a write and after a read.
///
/// A system call leaves the CPU's caches and branch predictors cold, and a send also wakes the
/// peer. When the ready calls all read, then all compute and then all write, they share that cost.
/// Unlike `yield_now`, this does not wait for the runtime to poll for I/O.
///
/// It is only a hint. A yield polls the task again, so most are skipped while a thread runs one call
/// at a time.
pub fn yield_to_ready_tasks() -> impl Future<Output = ()> {
    let mut yield_sequence = None;
    poll_fn(move |context| {
        let mut history = HISTORY.get();
        let poll = match yield_sequence {
            None if history.skip_count > 0 => {
                history.skip_count -= 1;
                Poll::Ready(())
            }
            None => Poll::Pending,
            Some(sequence) if sequence == history.sequence => {
                history.uncontended_count =
                    MAX_UNCONTENDED_YIELDS.min(history.uncontended_count + 1);
                if history.uncontended_count == MAX_UNCONTENDED_YIELDS {
                    history.skip_count = SKIPPED_YIELDS;
                }
                Poll::Ready(())
            }
            Some(_) => {
                (history.uncontended_count, history.skip_count) = (0, 0);
                Poll::Ready(())
            }
        };
        history.sequence = history.sequence.wrapping_add(1);
        HISTORY.set(history);
        if poll.is_pending() {
            yield_sequence = Some(history.sequence);
            context.waker().wake_by_ref();
        }
        poll
    })
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use super::*;

    /// Requests 1,000 yields, and returns how many were made.
    async fn count_yields() -> u32 {
        let mut yield_count = 0;
        for _ in 0..1000 {
            let mut future = pin!(yield_to_ready_tasks());
            poll_fn(|context| {
                let poll = future.as_mut().poll(context);
                yield_count += u32::from(poll.is_pending());
                poll
            })
            .await;
        }
        yield_count
    }

    #[tokio::test]
    async fn yields_are_skipped_only_while_one_task_runs() {
        assert!(count_yields().await < 50);
        for task in [(); 2].map(|()| tokio::spawn(count_yields())) {
            assert!(task.await.unwrap() > 900);
        }
    }
}
