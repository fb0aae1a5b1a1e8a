/// Declares a struct of amounts that add up. They are floats: a GPU's FLOPs would pass 2^64 within
/// a day.
#[macro_export]
macro_rules! amounts {
    ($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq)]
        pub struct $name {
            $($(#[$field_doc])* pub $field: f64,)*
        }

        impl $name {
            pub const NAMES: &[&str] = &[$(stringify!($field)),*];

            /// In the order of the names.
            pub fn values(&self) -> impl Iterator<Item = f64> + use<> {
                [$(self.$field),*].into_iter()
            }

            pub fn map(self, change: impl Fn(f64) -> f64) -> Self {
                Self { $($field: change(self.$field),)* }
            }

            /// From the value at each name's index.
            pub fn try_from_fn<E>(mut value: impl FnMut(usize) -> Result<f64, E>) -> Result<Self, E> {
                let mut indices = 0..;
                Ok(Self { $($field: value(indices.next().unwrap_or(0))?,)* })
            }
        }

        impl std::ops::AddAssign for $name {
            fn add_assign(&mut self, other: Self) {
                $(self.$field += other.$field;)*
            }
        }

        impl std::ops::Mul<f64> for $name {
            type Output = Self;

            fn mul(self, factor: f64) -> Self {
                Self { $($field: self.$field * factor,)* }
            }
        }
    };
}
