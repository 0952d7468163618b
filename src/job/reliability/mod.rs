//! Which tests are flaky, and what follows from that.
//!
//! A verdict only notes its [`Findings`]. One task then reviews the runs in turn, so that two which
//! end together are still compared.

mod bugs;
mod compare;
mod excuse;
mod export;
mod findings;
mod history;
mod quarantine;
mod repeat;
mod report;
mod review;
mod rolling;

use std::sync::Arc;

use super::Runs;
pub use export::ExportFormat;
pub use findings::Findings;
pub use history::{Execution, NamedTest, TestHistory};
pub use repeat::{Rate, Repetition};
pub use report::{Bucket, Reliability};

impl Runs {
    pub(super) fn watch_reliability(self: &Arc<Self>) {
        self.pool.spawn(self.clone().review_for_ever());
        self.pool.spawn(self.clone().roll_for_ever());
        self.pool.spawn(self.clone().give_way_for_ever());
        self.pool.spawn(self.clone().follow_bugs());
    }
}
