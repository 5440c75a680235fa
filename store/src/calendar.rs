//! Hours, days and months in UTC.

use anteroom_config::Period;
use chrono::{DateTime, Datelike, SecondsFormat, Utc};

/// Unix seconds.
pub type Time = i64;

pub(crate) const HOUR: Time = 3600;
pub const DAY: Time = 24 * HOUR;

pub fn now() -> Time {
    Utc::now().timestamp()
}

fn date(time: Time) -> DateTime<Utc> {
    DateTime::from_timestamp(time, 0).unwrap_or_default()
}

pub fn rfc3339(time: Time) -> String {
    date(time).to_rfc3339_opts(SecondsFormat::Secs, true)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Span {
    Hour,
    Day,
    Month,
}

impl From<Period> for Span {
    fn from(period: Period) -> Self {
        match period {
            Period::Day => Self::Day,
            Period::Month => Self::Month,
        }
    }
}

impl Span {
    pub(crate) const ALL: [Self; 3] = [Self::Hour, Self::Day, Self::Month];

    pub(crate) fn name(self) -> &'static str {
        ["hour", "day", "month"][self as usize]
    }

    /// When the one that holds `time` begins.
    pub fn start(self, time: Time) -> Time {
        match self {
            Self::Hour => time - time.rem_euclid(HOUR),
            Self::Day => time - time.rem_euclid(DAY),
            Self::Month => Self::Day.start(time) - Time::from(date(time).day0()) * DAY,
        }
    }

    /// When the next begins.
    pub fn end(self, time: Time) -> Time {
        self.start(self.start(time) + [HOUR, DAY, 31 * DAY][self as usize])
    }

    pub(crate) fn label(self, start: Time) -> String {
        let length = ["2026-01-31T23:00:00Z", "2026-01-31", "2026-01"][self as usize].len();
        rfc3339(start).chars().take(length).collect()
    }

    /// Covers whole hours from `from` up to `to` with as few of this span and shorter ones as it can.
    pub(crate) fn cover(self, from: Time, to: Time) -> Vec<(Self, Time, Time)> {
        let shorter = match self {
            _ if from >= to => return Vec::new(),
            Self::Hour => return vec![(self, from, to)],
            Self::Day => Self::Hour,
            Self::Month => Self::Day,
        };
        match (self.end(from - 1), self.start(to)) {
            (first, last) if first < last => {
                [shorter.cover(from, first), vec![(self, first, last)], shorter.cover(last, to)]
                    .concat()
            }
            _ => shorter.cover(from, to),
        }
    }
}
