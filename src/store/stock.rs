//! The warm benches that a transaction may hand over. It reads them in one statement and claims them in
//! another, however many leases it serves.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, ensure};
use sqlx::{AssertSqlSafe, query, query_as};

use super::columns::{Flag, placeholders};
use super::{BenchState, Phase, Slot, Transaction};
use crate::ids::{BenchId, SnapshotId};
use crate::moment::Moment;

/// What the lab says of a role at the moment of a hand-over.
#[derive(Clone, Default)]
pub struct Terms {
    /// `None` while the role is broken there.
    pub version: Option<String>,
    pub max: Option<u32>,
}

pub type TermsOf<'a> = &'a (dyn Fn(&str) -> Terms + Sync);

/// Each serving snapshot of the `wanted` roles, with its oldest warm benches as lines. Of a join with a
/// limit for each snapshot, the two databases have no form in common.
const READ: &str = "SELECT w.role, s.id, s.version, s.provider,
    CASE w.limited WHEN 1 THEN (SELECT COUNT(*) FROM snapshots a CROSS JOIN benches b
        WHERE a.role = w.role AND b.snapshot = a.id AND b.state = 'leased' AND b.parked = 0) ELSE 0 END,
    (SELECT COUNT(*) FROM (SELECT 1 FROM leases l CROSS JOIN slots t WHERE l.state IN ('waiting', 'active') AND l.open = 1
        AND l.grace_until IS NULL AND t.lease = l.id AND t.bench IS NULL AND t.role = w.role LIMIT 1) AS rival),
    COALESCE((SELECT string_agg(id || ' ' || created_at || ' ' || warm_at, '\n') FROM (SELECT id, created_at, warm_at
        FROM benches WHERE snapshot = s.id AND state = 'warm' AND parked = 0
        ORDER BY created_at LIMIT (SELECT MAX(asked) FROM wanted)) AS oldest), '')
    FROM wanted w CROSS JOIN snapshots s WHERE s.state = 'serving' AND s.role = w.role
    AND s.provider IN (SELECT name FROM providers WHERE draining = 0)";

struct Warm {
    bench: BenchId,
    snapshot: SnapshotId,
    version: String,
    provider: String,
    created_at: Moment,
    warm_at: Moment,
}

/// A role's.
#[derive(Default)]
struct Shelf {
    warm: Vec<Warm>,
    /// Counted only against a `max`.
    leased: i64,
    awaited: bool,
}

#[derive(Default)]
pub(super) struct Stock {
    shelves: HashMap<String, Shelf>,
    taken: Vec<BenchId>,
}

impl Stock {
    /// Enough for these slots.
    pub async fn read(tx: &mut Transaction, slots: Vec<(&str, &Terms)>) -> Result<Stock> {
        let (mut wanted, mut stock) = (BTreeMap::<_, (bool, i64)>::new(), Stock::default());
        for (role, terms) in slots {
            let (limited, asked) = wanted.entry(role).or_default();
            (*limited, *asked) = (*limited || terms.max.is_some(), *asked + 1);
        }
        if wanted.is_empty() {
            return Ok(stock);
        }
        let select = format!("WITH wanted (role, limited, asked) AS (VALUES {}) {READ}", placeholders(wanted.len(), 3));
        let mut select = query_as::<_, (String, SnapshotId, String, String, i64, i64, String)>(AssertSqlSafe(select));
        for (role, (limited, asked)) in wanted {
            select = select.bind(role).bind(Flag(limited)).bind(asked);
        }
        for (role, snapshot, version, provider, leased, rivals, lines) in select.fetch_all(&mut **tx).await? {
            let shelf = stock.shelves.entry(role).or_default();
            (shelf.leased, shelf.awaited) = (leased, rivals > 0);
            for line in lines.lines() {
                let mut words = line.split(' ');
                let bench = words.next().unwrap_or_default().parse()?;
                let mut moment = || anyhow::Ok(Moment::from_micros(words.next().context("no time")?.parse()?));
                let (created_at, warm_at, version, provider) =
                    (moment()?, moment()?, version.clone(), provider.clone());
                shelf.warm.push(Warm { bench, snapshot, version, provider, created_at, warm_at });
            }
        }
        Ok(stock)
    }

    /// Whether somebody waits for this role.
    pub fn is_awaited(&self, role: &str) -> bool {
        self.shelves.get(role).is_some_and(|shelf| shelf.awaited)
    }

    pub fn note_waiting(&mut self, role: &str) {
        self.shelves.get_mut(role).into_iter().for_each(|shelf| shelf.awaited = true);
    }

    /// Puts the oldest bench in the slot, of the lab's version if there is one. Returns since when it has been warm.
    pub fn fill(&mut self, slot: &mut Slot, terms: &Terms, current: bool, provider: Option<&str>) -> Option<Moment> {
        let shelf = self.shelves.get_mut(&slot.role)?;
        // A rollout's first bench comes on top of `max`, but must not be leased on top of it.
        if terms.max.is_some_and(|max| shelf.leased >= max.into()) {
            return None;
        }
        let behind = |warm: &Warm| terms.version.as_ref() != Some(&warm.version);
        let fits = |warm: &Warm| !(current && behind(warm)) && provider.is_none_or(|only| only == warm.provider);
        let fitting = shelf.warm.iter().enumerate().filter(|(_, warm)| fits(warm));
        let (best, _) = fitting.min_by_key(|(_, warm)| (behind(warm), warm.created_at))?;
        let warm = shelf.warm.remove(best);
        shelf.leased += 1;
        self.taken.push(warm.bench);
        (slot.bench, slot.snapshot, slot.phase) = (Some(warm.bench), Some(warm.snapshot), Some(Phase::Running));
        (slot.behind, slot.version, slot.provider) = (behind(&warm), Some(warm.version), Some(warm.provider));
        Some(warm.warm_at)
    }

    /// The guarded write that makes the filled slots' benches leased.
    pub async fn claim(self, tx: &mut Transaction) -> Result<()> {
        if self.taken.is_empty() {
            return Ok(());
        }
        let (count, ids) = (self.taken.len(), placeholders(1, self.taken.len()));
        // As an expression, the state can't lead either database to its index, which would list all that are warm.
        let claim = format!("UPDATE benches SET state = ${} WHERE id IN {ids} AND state || '' = 'warm'", count + 1);
        let claim = self.taken.into_iter().fold(query(AssertSqlSafe(claim)), |claim, bench| claim.bind(bench));
        let claimed = claim.bind(BenchState::Leased).execute(&mut **tx).await?.rows_affected();
        ensure!(claimed == count as u64, "a warm bench was taken by another writer of the database");
        Ok(())
    }
}
