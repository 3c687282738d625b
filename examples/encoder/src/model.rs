//! The layers of BERT. Queries, keys and values come from one linear layer, and each linear layer ends with its bias,
//! activation and residual in one kernel. The texts of a batch are packed, so no work goes to padding.

use anyhow::{Context, Result, bail, ensure};
use kiln::{
    DType, Session, Tensor,
    ops::{
        Activation, Attention, Expr, LayerNorm, Linear, RaggedAttention, Reduce, Reduction, RmsNorm, Weight,
    },
};
use kiln_hub::{Checkpoint, Source, Stored};

use crate::config::{Config, Pooling};

/// The least length that an embedding is divided by, as in PyTorch's `normalize`.
const LEAST_LENGTH: f32 = 1e-12;

/// An encoder's weights, on a device.
pub struct Model {
    session: Session,
    config: Config,
    words: Tensor,
    /// With the embedding of the first token type added.
    positions: Tensor,
    norm: Norm,
    layers: Vec<Layer>,
    /// What makes an RMS norm give vectors of length 1.
    unit: Tensor,
    is_padded: bool,
}

struct Layer {
    qkv: Dense,
    attended: Dense,
    attended_norm: Norm,
    up: Dense,
    down: Dense,
    down_norm: Norm,
}

struct Dense(Weight, Tensor);

struct Norm(Tensor, Tensor, f32);

impl Dense {
    fn of(&self, x: &Tensor) -> Linear {
        Linear::new(x, &self.0).bias(&self.1)
    }
}

impl Norm {
    fn of(&self, x: &Tensor) -> LayerNorm {
        LayerNorm::new(x, self.2).weight(&self.0).bias(&self.1)
    }
}

struct Weights<'a> {
    session: &'a Session,
    checkpoint: Checkpoint,
    /// A model that was saved with a head has `bert.` before every name.
    prefix: &'static str,
    width: usize,
    eps: f32,
}

impl Weights<'_> {
    fn stored(&self, name: &str, shape: &[usize]) -> Result<Stored> {
        let name = format!("{}{name}", self.prefix);
        self.checkpoint.read(&name, shape)?.widened(&name)
    }

    fn floats(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        self.stored(name, shape)?.floats(name)
    }

    fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.stored(name, shape)?.upload(self.session, shape)
    }

    /// The linear layers of these `names`, as one.
    fn dense(&self, names: &[String], [outputs, inputs]: [usize; 2]) -> Result<Dense> {
        let joined = |part: &str, shape: &[usize]| {
            let mut all = self.stored(&format!("{}.{part}", names[0]), shape)?;
            for name in &names[1..] {
                all.bytes.to_mut().extend_from_slice(&self.stored(&format!("{name}.{part}"), shape)?.bytes);
            }
            anyhow::Ok(all)
        };
        let all = names.len() * outputs;
        let weight = joined("weight", &[outputs, inputs])?.weight(self.session, &[all, inputs])?;
        Ok(Dense(weight, joined("bias", &[outputs])?.upload(self.session, &[all])?))
    }

    fn norm(&self, owner: &str) -> Result<Norm> {
        // Checkpoints that came from TensorFlow have its names.
        let is_old = self.checkpoint.has(&format!("{}{owner}.LayerNorm.gamma", self.prefix));
        let [weight, bias] = if is_old { ["gamma", "beta"] } else { ["weight", "bias"] }
            .map(|part| self.tensor(&format!("{owner}.LayerNorm.{part}"), &[self.width]));
        Ok(Norm(weight?, bias?, self.eps))
    }

    fn layer(&self, at: usize, inner: usize) -> Result<Layer> {
        let (name, width) = (|part: &str| format!("encoder.layer.{at}.{part}"), self.width);
        let qkv = ["query", "key", "value"].map(|part| name(&format!("attention.self.{part}")));
        Ok(Layer {
            qkv: self.dense(&qkv, [width, width])?,
            attended: self.dense(&[name("attention.output.dense")], [width, width])?,
            attended_norm: self.norm(&name("attention.output"))?,
            up: self.dense(&[name("intermediate.dense")], [inner, width])?,
            down: self.dense(&[name("output.dense")], [width, inner])?,
            down_norm: self.norm(&name("output"))?,
        })
    }
}

impl Model {
    /// Loads the weights of `source`, in f32.
    pub fn load(session: &Session, source: &Source, config: Config) -> Result<Self> {
        let (checkpoint, bert) = (Checkpoint::open(source)?, &config.bert);
        let prefix = if checkpoint.has("bert.embeddings.word_embeddings.weight") { "bert." } else { "" };
        let (width, eps) = (bert.hidden_size, bert.layer_norm_eps);
        let weights = Weights { session, checkpoint, prefix, width, eps };
        let words = weights.tensor("embeddings.word_embeddings.weight", &[bert.vocab_size, width])?;
        let shape = [bert.max_position_embeddings, width];
        let mut positions = weights.floats("embeddings.position_embeddings.weight", &shape)?;
        let types =
            weights.floats("embeddings.token_type_embeddings.weight", &[bert.type_vocab_size, width])?;
        for row in positions.chunks_mut(width) {
            row.iter_mut().zip(&types).for_each(|(value, first_type)| *value += first_type);
        }
        let layers = (0..bert.num_hidden_layers).map(|at| weights.layer(at, bert.intermediate_size));
        let (norm, layers) = (weights.norm("embeddings")?, layers.collect::<Result<_>>()?);
        if let Some(surplus) = weights.checkpoint.remaining().find(|name| name.contains("encoder.layer.")) {
            bail!("the configuration has no place for the checkpoint's tensor `{surplus}`");
        }
        Ok(Self {
            session: session.clone(),
            words,
            positions: session.tensor(&positions, shape)?,
            norm,
            layers,
            unit: session.tensor(&vec![(width as f32).sqrt().recip(); width], [width])?,
            config,
            is_padded: false,
        })
    }

    /// Pads the texts of a batch to the longest, as most runtimes do. It is slower, and gives the same embeddings.
    pub fn padded(self, is_padded: bool) -> Self {
        Self { is_padded, ..self }
    }

    /// The embeddings of these texts' tokens, as [texts, width]. They run as one batch.
    pub fn embed(&self, texts: &[impl AsRef<[u32]>]) -> Result<Tensor> {
        let texts: Vec<&[u32]> = texts.iter().map(AsRef::as_ref).collect();
        let (most, vocabulary) = (self.config.max_tokens, self.config.bert.vocab_size);
        for (at, text) in texts.iter().enumerate() {
            ensure!(
                (1..=most).contains(&text.len()),
                "text {at} has {} tokens, but must have 1 to {most}",
                text.len()
            );
            if let Some(token) = text.iter().find(|&&token| token as usize >= vocabulary) {
                bail!("text {at} has the token {token}, but the model knows only {vocabulary}");
            }
        }
        let length = texts.iter().map(|text| text.len()).max().context("there is no text to embed")?;
        self.forward(&texts, length).context("cannot run the model on the texts")
    }

    fn forward(&self, texts: &[&[u32]], length: usize) -> kiln::Result<Tensor> {
        let (session, batch, width) = (&self.session, texts.len(), self.config.bert.hidden_size);
        let span = |text: &[u32]| if self.is_padded { length } else { text.len() };
        let places = || texts.iter().flat_map(|&text| (0..span(text)).map(move |at| (text, at)));
        let rows = |table: &Tensor, index: Vec<i32>| {
            session.index_select(table, 0, &session.tensor(&index, [index.len()])?)
        };
        let words =
            rows(&self.words, places().map(|(text, at)| text.get(at).map_or(0, |&id| id as i32)).collect())?;
        let positions = rows(&self.positions, places().map(|(_, at)| at as i32).collect())?;
        let mut offsets = vec![0];
        for (at, text) in texts.iter().enumerate() {
            offsets.push(offsets[at] + span(text) as i32);
        }
        let bounds = match self.is_padded {
            true => {
                session.tensor(&texts.iter().map(|text| text.len() as i32).collect::<Vec<_>>(), [batch])?
            }
            false => session.tensor(&offsets, [batch + 1])?,
        };

        let mut x = session.run(&self.norm.of(&session.add(&words, &positions)?))?;
        let (heads, attended) = (self.config.bert.num_attention_heads, session.empty(x.shape(), DType::F32)?);
        let by_head = |rows: &Tensor| match self.is_padded {
            true => rows.reshape([batch, length, heads, width / heads])?.transpose(1, 2),
            false => rows.reshape([rows.shape()[0], heads, width / heads]),
        };
        for layer in &self.layers {
            let qkv = session.run(&layer.qkv.of(&x))?;
            let [q, k, v] = [0, 1, 2].map(|part| by_head(&qkv.slice(1, part * width..(part + 1) * width)?));
            let (q, k, v, out) = (q?, k?, v?, by_head(&attended)?);
            match self.is_padded {
                true => session.run_into(&Attention::new(&q, &k, &v).lengths(&bounds), &out)?,
                false => session.run_into(&RaggedAttention::new(&q, &k, &v, &bounds, &bounds), &out)?,
            }
            x = session
                .run(&layer.attended_norm.of(&session.run(&layer.attended.of(&attended).residual(&x))?))?;
            let inner = session.run(&layer.up.of(&x).activation(Activation::Gelu))?;
            x = session.run(&layer.down_norm.of(&session.run(&layer.down.of(&inner).residual(&x))?))?;
        }

        // Each text's states are gathered to one length. Past its end the last repeats, with no share.
        let (mut index, mut shares) = (Vec::new(), Vec::new());
        for (text, first) in texts.iter().zip(offsets) {
            let counted = if self.config.pooling == Pooling::Mean { text.len() } else { 1 };
            index.extend((0..length).map(|at| first + at.min(text.len() - 1) as i32));
            shares.extend((0..length).map(|at| if at < counted { 1.0 / counted as f32 } else { 0.0 }));
        }
        let (states, shares) =
            (rows(&x, index)?.reshape([batch, length, width])?, session.tensor(&shares, [batch, length, 1])?);
        let pooled = session.run(&Reduce::new(Reduction::Sum, Expr::from(states) * shares, [1]))?;
        match self.config.normalizes {
            true => {
                session.run(&RmsNorm::new(&pooled, LEAST_LENGTH.powi(2) / width as f32).weight(&self.unit))
            }
            false => Ok(pooled),
        }
    }
}
