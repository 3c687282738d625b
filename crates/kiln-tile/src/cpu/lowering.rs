//! A [`CpuOp`] in LLVM's terms.

use cubecl::ir::prelude::*;
use cubecl_llvm::shared::{
    intrinsic::call_op,
    to_llvm::{ToLLVMDialect, constant::insert_i32_const, insert::insert, ty::cube_type_to_llvm},
};
use pliron::builtin::types::{IntegerType, Signedness};
use pliron_llvm::{
    op_interfaces::CastOpInterface,
    ops::{BitcastOp, GepIndex, GetElementPtrOp, ShuffleVectorOp},
    types::{VectorType, VectorTypeKind, VoidType},
};

use super::{CpuOp, Intrinsic};

impl Intrinsic {
    const ALL: [Self; 8] = [
        Self::PrefetchOnce,
        Self::PrefetchNear,
        Self::PrefetchFar,
        Self::DotBytes,
        Self::MultiplyBytes,
        Self::MultiplyHalves,
        Self::SignBytes,
        Self::ShuffleBytes,
    ];

    /// The most words that one instruction takes on this processor.
    fn most_words(self) -> u32 {
        #[cfg(target_arch = "x86_64")]
        if self == Self::DotBytes && is_x86_feature_detected!("avx512vnni")
            || self == Self::ShuffleBytes && is_x86_feature_detected!("avx512bw")
        {
            return 16;
        }
        8
    }

    /// LLVM's name for it on this many words, the bits in an element of each operand, and those of the result.
    fn signature(self, words: u32) -> (String, &'static [u32], u32) {
        let either = |narrow, wide| format!("llvm.x86.{}", if words == 4 { narrow } else { wide });
        match self {
            Self::DotBytes => (format!("llvm.x86.avx512.vpdpbusd.{}", 32 * words), &[32, 8, 8], 32),
            Self::MultiplyBytes => (either("ssse3.pmadd.ub.sw.128", "avx2.pmadd.ub.sw"), &[8, 8], 16),
            Self::MultiplyHalves => (either("sse2.pmadd.wd", "avx2.pmadd.wd"), &[16, 16], 32),
            Self::SignBytes => (either("ssse3.psign.b.128", "avx2.psign.b"), &[8, 8], 8),
            Self::ShuffleBytes if words == 16 => ("llvm.x86.avx512.pshuf.b.512".into(), &[8, 8], 8),
            Self::ShuffleBytes => (either("ssse3.pshuf.b.128", "avx2.pshuf.b"), &[8, 8], 8),
            Self::PrefetchOnce | Self::PrefetchNear | Self::PrefetchFar => {
                ("llvm.prefetch.p0".into(), &[], 0)
            }
        }
    }
}

/// Inserts operations.
struct Writer<'a> {
    ctx: &'a mut Context,
    rewriter: &'a mut DialectConversionRewriter,
}

impl Writer<'_> {
    fn push<O: Op + OneResultInterface>(&mut self, make: impl FnOnce(&mut Context) -> O) -> Value {
        let op = make(self.ctx);
        insert(self.ctx, self.rewriter, &op)
    }

    fn vector(&mut self, words: u32, bits: u32) -> TypeHandle {
        let elem = IntegerType::get(self.ctx, bits, Signedness::Signless).into();
        VectorType::get(self.ctx, elem, 32 * words / bits, VectorTypeKind::Fixed).into()
    }

    fn recast(&mut self, value: Value, words: u32, bits: u32) -> Value {
        let to = self.vector(words, bits);
        self.push(|ctx| BitcastOp::new(ctx, value, to))
    }

    /// `intrinsic` of vectors of `words`: by halves, until they fit a register of `most`.
    fn apply(&mut self, intrinsic: Intrinsic, operands: &[Value], words: u32, most: u32) -> Value {
        if words > most {
            let half = words as i32 / 2;
            let [low, high] = [0..half, half..2 * half].map(|lanes| {
                let part = |&whole| {
                    self.push(|ctx| ShuffleVectorOp::new(ctx, whole, whole, lanes.clone().collect()))
                };
                let parts: Vec<_> = operands.iter().map(part).collect();
                self.apply(intrinsic, &parts, words / 2, most)
            });
            return self.push(|ctx| ShuffleVectorOp::new(ctx, low, high, (0..2 * half).collect()));
        }
        let (name, taken, given) = intrinsic.signature(words);
        let arguments =
            operands.iter().zip(taken).map(|(&value, &bits)| self.recast(value, words, bits)).collect();
        let result = self.vector(words, given);
        let result = self.push(|ctx| call_op(ctx, &name, result, arguments));
        self.recast(result, words, 32)
    }

    fn prefetch(&mut self, intrinsic: Intrinsic, buffer: Value, offset: Value) {
        let byte = IntegerType::get(self.ctx, 8, Signedness::Signless).into();
        let address = self.push(|ctx| GetElementPtrOp::new(ctx, buffer, vec![GepIndex::Value(offset)], byte));
        let locality = match intrinsic {
            Intrinsic::PrefetchOnce => 0,
            Intrinsic::PrefetchFar => 2,
            _ => 3,
        };
        // To read, how near to keep it, and that it is data.
        let options = [0, locality, 1].map(|option| insert_i32_const(self.ctx, self.rewriter, option));
        let (name, nothing) = (intrinsic.signature(0).0, VoidType::get(self.ctx).into());
        self.push(|ctx| call_op(ctx, &name, nothing, [&[address], &options[..]].concat()));
    }
}

#[op_interface_impl]
impl ToLLVMDialect for CpuOp {
    fn rewrite(
        &self,
        ctx: &mut Context,
        rewriter: &mut DialectConversionRewriter,
        _: &OperandsInfo,
    ) -> Result<()> {
        let name = self.get_attr_kiln_cpu_intrinsic(ctx).map(|name| name.as_str().to_string());
        let is_named = |intrinsic: &Intrinsic| Some(format!("{intrinsic:?}")) == name;
        let intrinsic = Intrinsic::ALL.into_iter().find(is_named).expect("`Intrinsic::add` names it");
        let op = self.get_operation();
        let (operands, result): (Vec<_>, _) =
            (op.deref(ctx).operands().collect(), op.deref(ctx).results().next());
        match result {
            Some(result) => {
                let vector = cube_type_to_llvm(ctx, result.get_type(ctx));
                let words =
                    vector.deref(ctx).downcast_ref::<VectorType>().map_or(0, VectorType::num_elements);
                assert!(words >= 8, "{intrinsic:?} takes two registers");
                let most = intrinsic.most_words().min(words / 2);
                let value = Writer { ctx, rewriter }.apply(intrinsic, &operands, words, most);
                rewriter.replace_operation_with_values(ctx, op, vec![value]);
            }
            None => {
                Writer { ctx, rewriter }.prefetch(intrinsic, operands[0], operands[1]);
                rewriter.erase_operation(ctx, op);
            }
        }
        Ok(())
    }
}
