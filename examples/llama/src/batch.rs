//! Sequences of tokens, and the pages that hold their keys and values.

use anyhow::{Context, Result, bail, ensure};
use kiln::{DType, Tensor, ops::CrossEntropy};

use crate::{
    Arithmetic, Model,
    pass::{Capacity, PAGE, Pass, Shape, Workspace},
};

/// The most tokens that go through the model together. It bounds the memory of a long prompt.
const CHUNK: usize = 512;

/// The longest prompt whose keys are read in their pages. That is slower, but needs no kernel that decoding does not.
const SHORT: usize = 96;

/// The most tokens whose logits are held at once, to score a text.
const SCORED: usize = 64;

/// Numbered sequences of tokens that share a pool of pages. All its memory is allocated when it is made.
pub struct Batch<'a> {
    workspace: Workspace<'a>,
    sequences: Vec<Sequence>,
    /// The pages that no sequence has, the next last.
    free: Vec<usize>,
    /// The most tokens in a sequence.
    length: usize,
    /// The last pass of a prompt and the last of a step, to be used again.
    passes: [Option<Pass>; 2],
    input: Vec<i32>,
}

#[derive(Clone, Default)]
struct Sequence {
    pages: Vec<usize>,
    len: usize,
}

impl Sequence {
    /// The row of the pool that holds a position.
    fn row(&self, position: usize) -> usize {
        self.pages[position / PAGE] * PAGE + position % PAGE
    }
}

impl<'a> Batch<'a> {
    /// As many empty sequences as there are `lengths`, with room for those. Any sequence may take any of them.
    pub fn new(model: &'a Model, lengths: &[usize], arithmetic: Arithmetic) -> Result<Self> {
        let (length, context) = (lengths.iter().copied().fold(1, usize::max), model.config.context);
        ensure!(length <= context, "{length} tokens are beyond {}", model.config.describe_context());
        let dtype = arithmetic.dtype;
        ensure!(DType::FLOATS.contains(&dtype), "activations cannot be {dtype}; choose f32, f16 or bf16");
        let (pages, sequences) = (lengths.iter().map(|len| len.div_ceil(PAGE)).sum(), lengths.len());
        let capacity = Capacity { pages, length, tokens: length.min(CHUNK).max(sequences), sequences };
        Ok(Self {
            workspace: Workspace::new(model, capacity, arithmetic)?,
            sequences: vec![Sequence::default(); sequences],
            free: (0..pages).rev().collect(),
            length,
            passes: [None, None],
            input: Vec::new(),
        })
    }

    /// Whether the last step ran as a device graph.
    pub fn steps_as_graph(&self) -> bool {
        self.passes[1].as_ref().is_some_and(Pass::is_graph)
    }

    /// Empties a sequence, and frees its pages.
    pub fn clear(&mut self, sequence: usize) {
        if let Some(sequence) = self.sequences.get_mut(sequence) {
            self.free.extend(sequence.pages.drain(..).rev());
            sequence.len = 0;
        }
    }

    /// Appends `tokens` to a sequence, and gives the logits of the token that follows, as [1, token] in `f32`. The next
    /// call overwrites them.
    pub fn feed(&mut self, sequence: usize, tokens: &[u32]) -> Result<Tensor> {
        self.check(&[(sequence, tokens)])?;
        let mut logits = None;
        for chunk in tokens.chunks(CHUNK) {
            logits = Some(self.forward(&[(sequence, chunk)])?.logits.clone());
        }
        logits.context("the prompt is empty")
    }

    /// Appends a token to each of several sequences in one pass, and gives a row of logits for each, as
    /// [`feed`](Self::feed) does.
    pub fn step(&mut self, tokens: &[(usize, u32)]) -> Result<Tensor> {
        let additions: Vec<_> =
            tokens.iter().map(|(sequence, token)| (*sequence, std::slice::from_ref(token))).collect();
        self.check(&additions)?;
        ensure!(!tokens.is_empty(), "a step needs a sequence");
        Ok(self.forward(&additions)?.logits.clone())
    }

    /// Appends all but the last of `tokens` to a sequence, and gives the mean negative logarithm of the probability of
    /// each but the first. Its exponential is the perplexity.
    pub fn surprise(&mut self, sequence: usize, tokens: &[u32]) -> Result<f64> {
        ensure!(tokens.len() > 1, "a text needs two tokens to be scored");
        let (session, fed) = (&self.workspace.model.session, &tokens[..tokens.len() - 1]);
        self.check(&[(sequence, fed)])?;
        let mut total = 0.0;
        for (chunk, next) in fed.chunks(CHUNK).zip(tokens[1..].chunks(CHUNK)) {
            let hidden = session.cast(&self.forward(&[(sequence, chunk)])?.hidden, DType::F32)?;
            for (first, next) in (0..).step_by(SCORED).zip(next.chunks(SCORED)) {
                let logits =
                    session.run(&self.workspace.head(&hidden.slice(0, first..first + next.len())?))?;
                let targets: Vec<_> = next.iter().map(|&token| i64::from(token)).collect();
                let losses =
                    session.run(&CrossEntropy::new(&logits, &session.tensor(&targets, [next.len()])?))?;
                total += losses.to_f64()?.iter().sum::<f64>();
            }
        }
        Ok(total / fed.len() as f64)
    }

    /// Requires the tokens of each sequence to be the model's, and to fit.
    fn check(&self, additions: &[(usize, &[u32])]) -> Result<()> {
        let (vocabulary, mut free) = (self.workspace.model.config.vocabulary, self.free.len());
        for (at, &(index, tokens)) in additions.iter().enumerate() {
            let sequence =
                self.sequences.get(index).with_context(|| format!("there is no sequence {index}"))?;
            ensure!(
                additions[..at].iter().all(|(other, _)| *other != index),
                "the sequence {index} is named twice"
            );
            let room = self.length.min((sequence.pages.len() + free) * PAGE) - sequence.len;
            ensure!(tokens.len() <= room, "{} tokens do not fit in room for {room}", tokens.len());
            free -= (sequence.len + tokens.len()).div_ceil(PAGE) - sequence.pages.len();
            if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
                bail!("the token {token} is outside the model's vocabulary of {vocabulary}");
            }
        }
        Ok(())
    }

    fn grow(&mut self, sequence: usize, count: usize) {
        let Sequence { pages, len } = &mut self.sequences[sequence];
        *len += count;
        let kept = self.free.len() - (len.div_ceil(PAGE) - pages.len());
        pages.extend(self.free.drain(kept..).rev());
    }

    /// Appends checked tokens: any number to one sequence, or one to each of several.
    fn forward(&mut self, additions: &[(usize, &[u32])]) -> Result<&Pass> {
        additions.iter().for_each(|&(index, tokens)| self.grow(index, tokens.len()));
        let each = additions.iter().map(|&(index, _)| &self.sequences[index]);
        let (count, sequences, first) =
            (additions[0].1.len(), additions.len(), &self.sequences[additions[0].0]);
        let new = each
            .clone()
            .flat_map(|sequence| (sequence.len - count..sequence.len).map(move |at| (sequence, at)));
        let input = &mut self.input;
        input.clear();
        let mut put =
            |values: &mut dyn Iterator<Item = usize>| input.extend(values.map(|value| value as i32));
        put(&mut additions.iter().flat_map(|(_, tokens)| *tokens).map(|&token| token as usize));
        put(&mut new.clone().map(|(_, position)| position));
        put(&mut new.map(|(sequence, position)| sequence.row(position)));
        let shape = if count > 1 && first.len > SHORT {
            put(&mut (0..first.len).map(|position| first.row(position)));
            Shape::Gathered { tokens: count, length: first.len }
        } else {
            let pages = self.length.div_ceil(PAGE);
            put(&mut (0..=sequences).map(|at| at * count));
            put(&mut each.clone().map(|sequence| sequence.len));
            put(&mut each
                .flat_map(|sequence| (0..pages).map(|at| sequence.pages.get(at).copied().unwrap_or(0))));
            Shape::Paged { tokens: count * sequences, sequences, pages }
        };
        let slot = &mut self.passes[usize::from(count == 1)];
        let pass = slot
            .take()
            .filter(|pass| pass.shape == shape)
            .map_or_else(|| self.workspace.record(shape), Ok)?;
        let pass = slot.insert(pass);
        pass.input.write(&self.input)?;
        pass.run(self.workspace.model.ranks.as_ref())?;
        Ok(pass)
    }
}
