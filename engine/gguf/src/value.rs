//! A value in the metadata. Writers differ in the widths that they give numbers, so none is kept.

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Unsigned(u64),
    Signed(i64),
    Float(f64),
    Bool(bool),
    String(String),
    List(Vec<Value>),
}

impl Value {
    /// Any integer that is not negative.
    pub fn as_usize(&self) -> Option<usize> {
        match *self {
            Self::Unsigned(number) => number.try_into().ok(),
            Self::Signed(number) => number.try_into().ok(),
            _ => None,
        }
    }

    /// Any number.
    pub fn as_f32(&self) -> Option<f32> {
        match *self {
            Self::Unsigned(number) => Some(number as f32),
            Self::Signed(number) => Some(number as f32),
            Self::Float(number) => Some(number as f32),
            _ => None,
        }
    }

    pub fn as_bool(&self) -> Option<bool> {
        match *self {
            Self::Bool(flag) => Some(flag),
            _ => None,
        }
    }

    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::String(text) => Some(text),
            _ => None,
        }
    }

    pub fn as_list(&self) -> Option<&[Value]> {
        match self {
            Self::List(values) => Some(values),
            _ => None,
        }
    }
}
