//! Exponential backoff between retries.

use std::time::Duration;

/// A sequence of delays that starts at `initial_delay` and doubles up to `max_delay`.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    initial_delay: Duration,
    max_delay: Duration,
    has_jitter: bool,
    retry_count: u32,
}

impl Backoff {
    pub const fn new(initial_delay: Duration, max_delay: Duration) -> Self {
        Self { initial_delay, max_delay, has_jitter: false, retry_count: 0 }
    }

    /// Scales each delay by a random factor from 0.5 to 1, so that replicas do not retry in step.
    #[must_use]
    pub const fn with_jitter(self) -> Self {
        Self { has_jitter: true, ..self }
    }

    /// Returns the delay that follows `retry_count` earlier retries, without advancing.
    pub fn get_delay(&self, retry_count: u32) -> Duration {
        let factor = 2_u32.saturating_pow(retry_count);
        let delay = self.initial_delay.saturating_mul(factor).min(self.max_delay);
        if self.has_jitter { delay.mul_f64(rand::random_range(0.5..1.0)) } else { delay }
    }

    /// Returns the next delay and advances the sequence.
    pub fn next_delay(&mut self) -> Duration {
        let delay = self.get_delay(self.retry_count);
        self.retry_count = self.retry_count.saturating_add(1);
        delay
    }

    /// Sleeps for the next delay.
    pub async fn sleep(&mut self) {
        tokio::time::sleep(self.next_delay()).await;
    }

    /// Returns the number of delays taken since creation or the last [`Self::reset`].
    pub fn retry_count(&self) -> u32 {
        self.retry_count
    }

    /// Restarts the sequence at `initial_delay`.
    pub fn reset(&mut self) {
        self.retry_count = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(5));

    #[test]
    fn delay_doubles_up_to_the_maximum_and_restarts_after_reset() {
        let mut backoff = BACKOFF;
        assert_eq!([(); 5].map(|()| backoff.next_delay().as_secs()), [1, 2, 4, 5, 5]);
        assert_eq!(backoff.get_delay(u32::MAX).as_secs(), 5);
        backoff.reset();
        assert_eq!(backoff.next_delay().as_secs(), 1);
    }

    #[test]
    fn jitter_varies_the_delay_between_half_and_full_length() {
        let delays = [(); 100].map(|()| BACKOFF.with_jitter().get_delay(2).as_millis());
        assert!(delays.iter().all(|delay| (2000..=4000).contains(delay)));
        assert!(delays.iter().any(|delay| *delay != delays[0]));
    }
}
