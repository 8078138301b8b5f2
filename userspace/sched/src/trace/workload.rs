//! A job's computation and traffic, and what is assumed of them when a trace names only a model.

use super::Worker;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Workload {
    /// Seconds an iteration.
    pub compute: f64,
    /// Bytes that each host sends to the next in an iteration.
    pub traffic: f64,
    pub overlap: f64,
}

/// A family of models, trained in data parallel. The gradients follow from a well-known member's parameters; the times
/// and overlaps are round guesses. `docs/reference/scheduling.md` has the same table.
pub(crate) struct Model {
    pub name: &'static str,
    /// A model whose name holds one of these is of the family.
    words: &'static [&'static str],
    compute: f64,
    gradient_bytes: f64,
    overlap: f64,
}

const LLM_WORDS: &[&str] = &["gpt", "llama", "llm", "glm", "qwen", "bloom"];

/// 13 billion parameters of 2 bytes.
const LARGE_LLM: Model = Model { name: "llm-13b", words: LLM_WORDS, compute: 1.5, gradient_bytes: 26e9, overlap: 0.3 };
/// 7 billion of 2 bytes.
const LLM: Model = Model { name: "llm-7b", words: LLM_WORDS, compute: 1.0, gradient_bytes: 14e9, overlap: 0.3 };
/// BERT-large: 340 million of 4 bytes.
const BERT: Model =
    Model { name: "bert", words: &["bert", "nmt", "transformer"], compute: 0.2, gradient_bytes: 1.36e9, overlap: 0.3 };
/// ResNet-50: 25 million of 4 bytes.
const VISION: Model =
    Model { name: "resnet", words: &["resnet", "vgg", "yolo"], compute: 0.12, gradient_bytes: 0.1e9, overlap: 0.5 };
/// Embeddings, which little computation hides.
const RECOMMENDER: Model = Model {
    name: "recommender",
    words: &["dlrm", "recommend", "ctr"],
    compute: 0.1,
    gradient_bytes: 2e9,
    overlap: 0.1,
};

impl Model {
    /// The family that `name` is of, if it is known.
    pub fn named(name: &str, gpus: usize) -> Option<&'static Self> {
        let (name, llm) = (name.to_lowercase(), if gpus >= 64 { &LARGE_LLM } else { &LLM });
        [llm, &BERT, &VISION, &RECOMMENDER].into_iter().find(|model| model.words.iter().any(|word| name.contains(word)))
    }

    /// The family that a job of this size is taken for.
    pub fn by_size(gpus: usize) -> &'static Self {
        match gpus {
            64.. => &LARGE_LLM,
            32.. => &LLM,
            8.. => &BERT,
            _ => &VISION,
        }
    }

    /// A ring all-reduce among n GPUs sends 2 (n − 1) / n of the gradients over each step of the ring.
    pub fn workload(&self, workers: &[Worker]) -> Workload {
        let gpus = workers.iter().map(|worker| worker.gpus).sum::<usize>() as f64;
        let traffic = (self.gradient_bytes * 2.0 * (gpus - 1.0) / gpus).round();
        Workload { compute: self.compute, traffic, overlap: self.overlap }
    }
}
