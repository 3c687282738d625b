//! Narrow ResNets with made-up weights, whole and damaged.

use std::collections::BTreeMap;

use kiln::Session;
use safetensors::{Dtype, tensor::TensorView};
use serde_json::{Value, json};

use crate::{Folder, checksum};

/// The shape and the values of each tensor.
#[derive(Default)]
struct Weights(BTreeMap<String, (Vec<usize>, Vec<f32>)>);

impl Weights {
    /// Those of timm's model of three classes, with these `channels` and `layers`.
    fn new(is_bottleneck: bool, channels: [usize; 4], layers: [usize; 4]) -> Self {
        let (mut weights, mut inputs) = (Self::default(), 64);
        weights.add_layer("conv1", "bn1", [64, 3, 7, 7]);
        for (stage, (width, depth)) in (1..).zip(channels.into_iter().zip(layers)) {
            for at in 0..depth {
                let (name, block_inputs) = (format!("layer{stage}.{at}"), inputs);
                let convolutions: &[_] =
                    if is_bottleneck { &[(width, 1), (width, 3), (4 * width, 1)] } else { &[(width, 3); 2] };
                for (number, &(outputs, size)) in (1..).zip(convolutions) {
                    let [conv, norm] = ["conv", "bn"].map(|part| format!("{name}.{part}{number}"));
                    weights.add_layer(&conv, &norm, [outputs, inputs, size, size]);
                    inputs = outputs;
                }
                if at == 0 {
                    let [conv, norm] = [0, 1].map(|part| format!("{name}.downsample.{part}"));
                    weights.add_layer(&conv, &norm, [inputs, block_inputs, 1, 1]);
                }
            }
        }
        weights.add("fc.weight", &[3, inputs]);
        weights.add("fc.bias", &[3]);
        weights
    }

    fn resnet18() -> Self {
        Self::new(false, [4, 4, 8, 8], [2; 4])
    }

    fn add_layer(&mut self, conv: &str, norm: &str, shape: [usize; 4]) {
        self.add(&format!("{conv}.weight"), &shape);
        for part in ["weight", "bias", "running_mean", "running_var"] {
            self.add(&format!("{norm}.{part}"), &shape[..1]);
        }
    }

    fn add(&mut self, name: &str, shape: &[usize]) {
        let (start, len) = (checksum(name.bytes()) as usize % 1000, shape.iter().product::<usize>());
        let value = |at: usize| match (at * at % 101) as f32 / 50.0 - 1.0 {
            unit if shape.len() > 1 => 2.0 * unit / ((len / shape[0]) as f32).sqrt(),
            unit if name.ends_with("weight") || name.ends_with("var") => 1.0 + unit / 2.0,
            unit => unit / 4.0,
        };
        self.0.insert(name.into(), (shape.into(), (start..start + len).map(value).collect()));
    }

    /// A folder with these weights, and these `fields` of `config.json`.
    fn save(&self, fields: Value) -> Folder {
        let bytes: Vec<Vec<u8>> = self
            .0
            .values()
            .map(|(_, values)| values.iter().flat_map(|value| value.to_le_bytes()).collect())
            .collect();
        let views = self.0.iter().zip(&bytes).map(|((name, (shape, _)), bytes)| {
            (name, TensorView::new(Dtype::F32, shape.clone(), bytes).unwrap())
        });
        let folder = Folder::new(fields);
        safetensors::serialize_to_file(views, None, &folder.path("model.safetensors")).unwrap();
        folder
    }
}

#[test]
fn both_kinds_of_block_give_timms_logits() {
    let basic = Weights::resnet18().save(json!({ "model_args": { "channels": [4, 4, 8, 8] } }));
    let (channels, layers) = ([2, 2, 4, 4], [1, 2, 1, 1]);
    let bottleneck = Weights::new(true, channels, layers).save(
        json!({ "architecture": "resnet50", "model_args": { "channels": channels, "layers": layers } }),
    );
    // They were computed in f64.
    for (folder, expected) in
        [(basic, [-2.751101, 39.045278, -5.191592]), (bottleneck, [-1.248325, 0.791217, -4.476544])]
    {
        let logits = &folder.report(Session::auto().unwrap().backend())["logits"];
        let is_close = |at: usize| (logits[at].as_f64().unwrap() - expected[at]).abs() < 2e-4;
        assert!((0..3).all(is_close), "{logits} is not {expected:?}");
    }
}

#[test]
fn a_missing_or_surplus_block_is_named() {
    for part in ["layer1.1.", "layer4.1.", "layer1.0.downsample.", "layer3.0.downsample.", "fc."] {
        let mut weights = Weights::resnet18();
        weights.0.retain(|name, _| !name.starts_with(part));
        weights.save(json!({})).refuses(&format!("has no tensor `{part}"));
    }
    Weights::new(false, [4, 4, 8, 8], [2, 3, 2, 2]).save(json!({})).refuses("such as `layer2.2.");
    Weights::resnet18().save(json!({ "architecture": "resnet34" })).refuses("has no tensor `layer1.2.");
}

#[test]
fn a_tensor_of_another_shape_is_named() {
    let mut weights = Weights::resnet18();
    weights.add("layer2.1.conv1.weight", &[4, 4, 1, 1]);
    weights.save(json!({})).refuses("`layer2.1.conv1.weight` has shape [4, 4, 1, 1]");
    // One channel would broadcast.
    let mut weights = Weights::resnet18();
    weights.add_layer("layer3.0.downsample.0", "layer3.0.downsample.1", [1, 4, 1, 1]);
    weights.save(json!({})).refuses("`layer3.0` gives 8 channels, but its shortcut gives 1");
}

#[test]
fn a_weight_that_is_no_number_is_named() {
    for (name, value) in [
        ("conv1.weight", f32::NAN),
        ("layer2.0.bn1.bias", f32::NEG_INFINITY),
        ("layer4.1.bn2.running_var", -1.0),
        ("fc.bias", f32::NAN),
    ] {
        let mut weights = Weights::resnet18();
        weights.0.get_mut(name).unwrap().1[2] = value;
        weights.save(json!({})).refuses(&format!("element 2 of `{name}` is {value}"));
    }
    let mut weights = Weights::resnet18();
    weights.0.get_mut("fc.weight").unwrap().1.fill(f32::MAX);
    weights.save(json!({})).refuses("the logits overflow");
}

#[test]
fn a_model_with_other_layers_is_named() {
    for (fields, words) in [
        (json!({ "architecture": "resnet18d" }), "`resnet18d`"),
        (json!({ "global_pool": "max" }), "`global_pool`"),
        (json!({ "model_args": { "act_layer": "silu" } }), "`act_layer`"),
        (json!({ "model_args": { "output_stride": 8 } }), "`output_stride`"),
    ] {
        Folder::new(fields).refuses(words);
    }
}
