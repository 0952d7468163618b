//! A part of a run's log, so that a page can show any place in one of any size.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use benchyard_agent::frame::Kind;
use serde::Serialize;

use super::Runs;
use super::log::Frames;
use crate::ids::RunId;
use crate::store::Blob;

/// An excerpt ends with the frame that passes this.
const SIZE: u64 = 64 << 10;
/// A reader who follows the end and falls further behind skips ahead.
const MAX_LAG: u64 = 4 * SIZE;
const LONGEST_POLL: Duration = Duration::from_secs(25);

/// Offsets are those of frames, as an excerpt or a step gives them.
#[derive(Clone, Copy)]
pub enum Stretch {
    From(u64),
    Before(u64),
    /// From here, or else the end if that is far ahead. Waits for output.
    Following(u64),
}

#[derive(Debug, Default, PartialEq, Serialize, utoipa::ToSchema)]
pub struct Excerpt {
    pub start: u64,
    pub end: u64,
    /// Of the whole log so far.
    pub length: u64,
    /// The log grows no more.
    pub complete: bool,
    /// Each piece of text with its looks: any of `bold`, `dim`, `italic`, `underline`, `fg0` to
    /// `fg15`, and `bg0` to `bg15`.
    #[schema(value_type = Vec<Vec<String>>)]
    pub pieces: Vec<(String, String)>,
}

impl Frames {
    /// Frames can only be told apart from the front, so this walks their headers.
    fn excerpt_start(&mut self, from: u64, before: u64) -> io::Result<u64> {
        self.seek(from)?;
        let mut starts = VecDeque::from([from]);
        while self.at < before {
            let start = self.at;
            let Some((_, size)) = self.header()? else { break };
            self.file.seek_relative(size.into())?;
            starts.push_back(start);
            while starts.get(1).is_some_and(|next| self.at - next >= SIZE) {
                starts.pop_front();
            }
        }
        Ok(starts[0])
    }
}

fn read(path: &Path, stretch: Stretch) -> io::Result<Excerpt> {
    if !path.exists() {
        return Ok(Excerpt::default());
    }
    let mut frames = Frames::of(File::open(path)?)?;
    let length = frames.length;
    let (start, limit) = match stretch {
        Stretch::From(from) => (from.min(length), from.saturating_add(SIZE)),
        Stretch::Before(before) => (frames.excerpt_start(0, before)?, before),
        Stretch::Following(from) if length.saturating_sub(from) > MAX_LAG => {
            (frames.excerpt_start(from, length)?, length)
        }
        Stretch::Following(from) => (from.min(length), length),
    };
    frames.seek(start)?;
    let mut text = Vec::new();
    while frames.at < limit {
        let Some((kind, size)) = frames.header()? else { break };
        match kind == Kind::Exit as u8 {
            true => frames.file.seek_relative(size.into())?,
            false => _ = frames.file.by_ref().take(size.into()).read_to_end(&mut text)?,
        }
    }
    // A character that is split between two excerpts belongs to the first.
    let (end, goes_on) = (frames.at, |byte: &u8| byte & 0xc0 == 0x80);
    let begun = text.iter().take(3).take_while(|byte| start > 0 && goes_on(byte)).count();
    frames.seek(end)?;
    if let Some((_, size)) = frames.header()? {
        let mut next = Vec::new();
        frames.file.by_ref().take(size.min(3).into()).read_to_end(&mut next)?;
        text.extend(next.into_iter().take_while(|byte| end > start && goes_on(byte)));
    }
    let pieces = super::looks::pieces(&text[begun..]);
    Ok(Excerpt { start, end, length, complete: false, pieces })
}

impl Runs {
    pub async fn excerpt(&self, id: RunId, stretch: Stretch) -> Result<Excerpt> {
        self.still_has(self.get(id).await?.id, Blob::Log).await?;
        let mut over = self.live(id).map(|live| live.over.subscribe());
        let deadline = tokio::time::Instant::now() + LONGEST_POLL;
        let log = self.folders.readable_log(id, over.is_some()).await?;
        loop {
            // Looked at before reading, so that no last output is missed.
            let complete = over.as_mut().is_none_or(|over| *over.borrow_and_update());
            let path = log.path.clone();
            let mut excerpt = Excerpt { complete, ..tokio::task::spawn_blocking(move || read(&path, stretch)).await?? };
            // An earlier server may have shown more than this one has yet.
            if let Stretch::Following(from) = stretch
                && !complete
                && from > excerpt.length
            {
                (excerpt.start, excerpt.end) = (from, from);
            }
            let waits = matches!(stretch, Stretch::Following(_)) && !complete && excerpt.start == excerpt.end;
            let Some(over) = over.as_mut().filter(|_| waits) else { return Ok(excerpt) };
            if !matches!(tokio::time::timeout_at(deadline, over.changed()).await, Ok(Ok(()))) {
                return Ok(excerpt);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use benchyard_agent::frame::encode;

    use super::*;

    /// Its frames end anywhere in a character.
    fn log(text: &str) -> tempfile::NamedTempFile {
        let file = tempfile::NamedTempFile::new().unwrap();
        let frames: Vec<_> = text
            .as_bytes()
            .chunks(211)
            .map(|piece| encode(Kind::Stdout, piece))
            .chain([encode(Kind::Exit, b"{}")])
            .collect();
        std::fs::write(&file, frames.concat()).unwrap();
        file
    }

    #[test]
    fn excerpts_join_up_in_both_directions() {
        let whole: String = (0..3000).map(|number| format!("{number:試>width$}\n", width = number % 200)).collect();
        let file = log(&whole);
        let text = |excerpt: &Excerpt| excerpt.pieces.iter().map(|(text, _)| text.as_str()).collect::<String>();

        let (mut at, mut seen) = (0, String::new());
        while let excerpt = read(file.path(), Stretch::From(at)).unwrap()
            && excerpt.end > at
        {
            (at, seen) = (excerpt.end, seen + &text(&excerpt));
        }
        assert!(seen == whole);

        let last = read(file.path(), Stretch::Following(0)).unwrap();
        assert!(last.end == last.length && last.end - last.start < 2 * SIZE);
        let (mut at, mut seen) = (last.start, text(&last));
        while at > 0 {
            let excerpt = read(file.path(), Stretch::Before(at)).unwrap();
            (at, seen) = (excerpt.start, text(&excerpt) + &seen);
        }
        assert!(seen == whole);
    }
}
