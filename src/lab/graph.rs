//! Expands `needs` and `include`: depth first, each thing once.

use std::collections::HashSet;

use super::Problem;
use super::library::{Entry, Shelf};
use super::node::Name;

const MAX_DEPTH: usize = 100;
const MAX_PROBLEMS: usize = 1000;

pub struct Walk<'a, T> {
    shelf: &'a Shelf<T>,
    edges: fn(&T) -> &[Name],
    seen: HashSet<&'a str>,
    /// The things being expanded, each with the reference that is being followed out of it.
    trail: Vec<(&'a str, &'a Name)>,
    /// Each thing after all that it names.
    pub order: Vec<&'a T>,
    /// The names of `order`.
    pub names: Vec<&'a str>,
    /// Of the references, and of everything reached.
    pub problems: Vec<Problem>,
    /// Whether everything named was found and read.
    pub complete: bool,
}

impl<'a, T> Walk<'a, T> {
    pub fn new(shelf: &'a Shelf<T>, edges: fn(&T) -> &[Name]) -> Self {
        Self {
            shelf,
            edges,
            seen: HashSet::new(),
            trail: Vec::new(),
            order: Vec::new(),
            names: Vec::new(),
            problems: Vec::new(),
            complete: true,
        }
    }

    pub fn follow(&mut self, name: &'a Name) {
        if self.problems.len() >= MAX_PROBLEMS {
            self.complete = false;
        } else if let Some(start) = self.trail.iter().position(|(from, _)| *from == name.text) {
            self.problems.push(self.cycle(start));
        } else if self.trail.len() > MAX_DEPTH {
            let kind = self.shelf.kind;
            let message = format!("{kind}s nest more than {MAX_DEPTH} deep here; flatten them");
            self.miss(name.place.problem(message));
        } else {
            match self.shelf.find(name) {
                Ok(entry) => self.enter(&name.text, entry),
                Err(problem) => self.miss(problem),
            }
        }
    }

    pub fn enter(&mut self, name: &'a str, entry: &'a Entry<T>) {
        if !self.seen.insert(name) {
            return;
        }
        self.problems.extend_from_slice(&entry.problems);
        let Some(value) = &entry.value else {
            self.complete = false;
            return;
        };
        for edge in (self.edges)(value) {
            self.trail.push((name, edge));
            self.follow(edge);
            self.trail.pop();
        }
        self.order.push(value);
        self.names.push(name);
    }

    fn miss(&mut self, problem: Problem) {
        self.complete = false;
        self.problems.push(problem);
    }

    /// Starts at the first name in the alphabet, so it's one problem wherever the walk began.
    fn cycle(&self, start: usize) -> Problem {
        let mut cycle = self.trail[start..].to_vec();
        let first = (0..cycle.len()).min_by_key(|index| cycle[*index].0);
        cycle.rotate_left(first.unwrap_or(0));
        let names: Vec<_> = cycle.iter().map(|(name, _)| *name).collect();
        cycle[0].1.place.problem(format!(
            "{}s form a cycle: {} -> {}; remove one of these links",
            self.shelf.kind,
            names.join(" -> "),
            names[0]
        ))
    }
}
