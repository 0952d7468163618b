//! A terminal's colour codes, as words that a page has styles for.

use anstyle_parse::{DefaultCharAccumulator, Params, Parser, Perform};

const EFFECTS: [&str; 4] = ["bold", "dim", "italic", "underline"];

#[derive(Clone, Copy, Default, PartialEq)]
struct Looks {
    effects: [bool; 4],
    /// Of the text and of its ground.
    colours: [Option<u16>; 2],
}

/// The nearest basic colour, which a theme can keep readable.
fn nearest(levels: [u16; 3]) -> u16 {
    let brightest = levels.into_iter().max().unwrap_or(0);
    (0..).zip(levels).map(|(bit, level)| u16::from(level > brightest / 3 * 2) << bit).sum()
}

/// What follows 38 or 48.
fn extended(codes: &mut impl Iterator<Item = u16>) -> Option<u16> {
    Some(match (codes.next()?, codes.next()?) {
        (5, index @ ..16) => index,
        (5, index @ ..232) => nearest([36, 6, 1].map(|place| (index - 16) / place % 6 * 51)),
        (5, _) => 7,
        (_, red) => nearest([red, codes.next()?, codes.next()?]),
    })
}

#[derive(Default)]
struct Reader {
    now: Looks,
    pieces: Vec<(String, Looks)>,
}

impl Perform for Reader {
    fn print(&mut self, character: char) {
        match self.pieces.last_mut().filter(|(_, looks)| *looks == self.now) {
            Some((text, _)) => text.push(character),
            None => self.pieces.push((character.into(), self.now)),
        }
    }

    fn execute(&mut self, byte: u8) {
        if matches!(byte, b'\n' | b'\r' | b'\t') {
            self.print(byte.into());
        }
    }

    fn csi_dispatch(&mut self, parameters: &Params, private: &[u8], _: bool, action: u8) {
        let mut codes = parameters.iter().flatten().copied().filter(|_| action == b'm' && private.is_empty());
        while let Some(code) = codes.next() {
            let (Looks { effects, colours }, side) = (&mut self.now, usize::from(matches!(code, 40..50 | 100..)));
            match code {
                0 => self.now = Looks::default(),
                1..=4 => effects[usize::from(code - 1)] = true,
                22 => effects[..2].fill(false),
                23 | 24 => effects[usize::from(code - 21)] = false,
                30..=37 | 40..=47 => colours[side] = Some(code % 10),
                90..=97 | 100..=107 => colours[side] = Some(code % 10 + 8),
                38 | 48 => colours[side] = extended(&mut codes),
                39 | 49 => colours[side] = None,
                _ => {}
            }
        }
    }
}

/// Each piece of text with its looks. All other codes vanish.
pub fn pieces(output: &[u8]) -> Vec<(String, String)> {
    let (mut parser, mut reader) = (Parser::<DefaultCharAccumulator>::new(), Reader::default());
    String::from_utf8_lossy(output).bytes().for_each(|byte| parser.advance(&mut reader, byte));
    let words = |Looks { effects, colours }| {
        let effects = EFFECTS.iter().zip(effects).filter(|(_, on)| *on).map(|(word, _)| word.to_string());
        let colours = ["fg", "bg"].iter().zip(colours).filter_map(|(side, colour)| Some(format!("{side}{}", colour?)));
        effects.chain(colours).collect::<Vec<_>>().join(" ")
    };
    reader.pieces.into_iter().map(|(text, looks)| (text, words(looks))).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn colours_become_words_and_other_codes_vanish() {
        let output = "ä\x1b[1;31mb\x1b[22mc\x1b[m\x1b]0;title\x07\x1b[2K\x1b[38;5;46md\x1b[39;48;2;0;0;200me\n";
        let expected = [("ä", ""), ("b", "bold fg1"), ("c", "fg1"), ("d", "fg2"), ("e\n", "bg4")];
        assert_eq!(super::pieces(output.as_bytes()), expected.map(|(text, looks)| (text.into(), looks.into())));
    }

    #[test]
    fn fuzz_colours() {
        crate::fuzz::check(&["a\x1b[1;38;5;200mé\x1b[48:2:1:2:3m\r\n\x1b]0;t\x07\x1b[22;107mb\x1b[0m"], |bytes| {
            let pieces = super::pieces(bytes);
            assert!(pieces.iter().all(|(text, _)| !text.contains('\x1b')));
            !pieces.is_empty()
        });
    }
}
