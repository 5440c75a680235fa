//! What the controller cannot see at the moment.

use crate::inventory::Kind;

/// The kinds whose watches are failing or have yet to list them, and whether the ledger is unread.
#[derive(Clone, Copy, Debug, Default)]
pub struct Gaps {
    kinds: u16,
    pub spend: bool,
}

impl Gaps {
    pub fn of(kinds: impl IntoIterator<Item = Kind>, spend: bool) -> Self {
        Self { kinds: kinds.into_iter().fold(0, |all, kind| all | 1 << kind as u16), spend }
    }

    pub fn lacks(self, kind: Kind) -> bool {
        self.kinds & 1 << kind as u16 != 0
    }

    /// Whether a claim or a class that seems not to exist may only be unseen.
    pub fn lacks_claims(self) -> bool {
        [Kind::Claim, Kind::Template, Kind::DeviceClass].into_iter().any(|kind| self.lacks(kind))
    }
}
