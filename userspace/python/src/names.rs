//! Collectives, types and reductions, by the names that torch gives them.

use braid::Rank;
use braid_collective::{Collective, DataType, ReduceOp};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyString;

/// In Python: a collective's name, its type, its reduction if it has one, and its root.
#[derive(Clone, Copy)]
pub struct What(pub Collective, pub DataType);

impl FromPyObject<'_, '_> for What {
    type Error = PyErr;

    fn extract(what: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let (name, Type(data_type), op, root): (Bound<'_, PyString>, _, Option<Reduction>, usize) = what.extract()?;
        let collective = match (name.to_str()?, op.map(|op| op.0), Rank(root)) {
            ("all_reduce", Some(op), _) => Collective::AllReduce(op),
            ("reduce", Some(op), root) => Collective::Reduce(op, root),
            ("broadcast", _, root) => Collective::Broadcast(root),
            ("all_gather", ..) => Collective::AllGather,
            ("reduce_scatter", Some(op), _) => Collective::ReduceScatter(op),
            ("all_to_all", ..) => Collective::AllToAll,
            ("gather", _, root) => Collective::Gather(root),
            ("scatter", _, root) => Collective::Scatter(root),
            ("barrier", ..) => Collective::Barrier,
            (other, ..) => return Err(PyValueError::new_err(format!("braid has no collective {other}"))),
        };
        Ok(Self(collective, data_type))
    }
}

struct Type(DataType);

impl FromPyObject<'_, '_> for Type {
    type Error = PyErr;

    fn extract(name: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        Ok(Self(match name.cast::<PyString>()?.to_str()? {
            "float32" => DataType::F32,
            "float64" => DataType::F64,
            "float16" => DataType::F16,
            "bfloat16" => DataType::BF16,
            "int8" => DataType::I8,
            "uint8" => DataType::U8,
            "int16" => DataType::I16,
            "uint16" => DataType::U16,
            "int32" => DataType::I32,
            "uint32" => DataType::U32,
            "int64" => DataType::I64,
            "uint64" => DataType::U64,
            "bool" => DataType::Bool,
            "complex64" => DataType::Complex64,
            "complex128" => DataType::Complex128,
            other => DataType::opaque(other),
        }))
    }
}

/// In Python, a name and the factor that only `PREMUL_SUM` uses.
struct Reduction(ReduceOp);

impl FromPyObject<'_, '_> for Reduction {
    type Error = PyErr;

    fn extract(pair: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let (name, factor): (Bound<'_, PyString>, f64) = pair.extract()?;
        Ok(Self(match name.to_str()? {
            "SUM" => ReduceOp::Sum,
            "AVG" => ReduceOp::Average,
            "PRODUCT" => ReduceOp::Product,
            "MIN" => ReduceOp::Min,
            "MAX" => ReduceOp::Max,
            "BAND" => ReduceOp::BitAnd,
            "BOR" => ReduceOp::BitOr,
            "BXOR" => ReduceOp::BitXor,
            "PREMUL_SUM" => ReduceOp::premultiplied_sum(factor),
            other => return Err(PyValueError::new_err(format!("braid has no reduction {other}"))),
        }))
    }
}
