//! A timer for a deadline that keeps moving away, as one does with every token.
//!
//! Setting a timer takes a lock that threads share. This one is moved only when it rings early,
//! or when the deadline comes closer.

use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use futures_util::FutureExt;
use tokio::task::unconstrained;
use tokio::time::{Instant, Sleep, sleep_until};

/// The timer, once something has had to wait, and the task that it will wake.
#[derive(Default)]
pub struct Alarm(Option<(Pin<Box<Sleep>>, Waker)>);

impl Alarm {
    #[inline]
    pub fn poll_until(&mut self, context: &mut Context<'_>, deadline: Instant) -> Poll<()> {
        let is_set = self.0.as_ref().is_some_and(|(sleep, waker)| {
            sleep.deadline() <= deadline && !sleep.is_elapsed() && waker.will_wake(context.waker())
        });
        if is_set { Poll::Pending } else { self.set(context, deadline) }
    }

    fn set(&mut self, context: &mut Context<'_>, deadline: Instant) -> Poll<()> {
        let (sleep, waker) =
            self.0.get_or_insert_with(|| (Box::pin(sleep_until(deadline)), Waker::noop().clone()));
        waker.clone_from(context.waker());
        if deadline < sleep.deadline() {
            sleep.as_mut().reset(deadline);
        }
        loop {
            // A task that has used up its turn would otherwise leave no waker with the timer.
            ready!(unconstrained(sleep.as_mut()).poll_unpin(context));
            if sleep.deadline() >= deadline {
                return Poll::Ready(());
            }
            sleep.as_mut().reset(deadline);
        }
    }

    /// The result of `work`, unless the deadline comes first.
    pub fn within<F: Future>(
        &mut self,
        deadline: Instant,
        mut work: Pin<&mut F>,
    ) -> impl Future<Output = Option<F::Output>> {
        std::future::poll_fn(move |context| match work.as_mut().poll(context) {
            Poll::Ready(output) => Poll::Ready(Some(output)),
            Poll::Pending => self.poll_until(context, deadline).map(|()| None),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;
    use std::pin::pin;
    use std::time::Duration;

    use super::*;

    /// Leaves the alarm set for `first`, then returns how long another task waits for `second`.
    async fn rings_after(first: u64, second: u64, uses_up_its_turn: bool) -> u64 {
        let (mut alarm, start) = (Alarm::default(), Instant::now());
        let at = move |seconds| start + Duration::from_secs(seconds);
        assert!(alarm.within(at(first), pin!(tokio::task::yield_now())).await.is_some());
        let wait = tokio::spawn(async move {
            let work = async {
                for _ in 0..if uses_up_its_turn { 1000 } else { 0 } {
                    tokio::task::consume_budget().await;
                }
                pending::<()>().await
            };
            alarm.within(at(second), pin!(work)).await
        });
        assert_eq!(tokio::time::timeout_at(at(100), wait).await.unwrap().unwrap(), None);
        start.elapsed().as_secs()
    }

    #[tokio::test(start_paused = true)]
    async fn rings_at_the_last_deadline_given_for_the_last_task_that_asked() {
        for uses_up_its_turn in [false, true] {
            assert_eq!(rings_after(5, 9, uses_up_its_turn).await, 9);
            assert_eq!(rings_after(9, 5, uses_up_its_turn).await, 5);
            assert_eq!(rings_after(5, 5, uses_up_its_turn).await, 5);
        }
    }
}
