//! The derive macro behind `kiln_launch::Lend`. Use it through that crate.

use proc_macro2::TokenStream;
use quote::{format_ident, quote};
use syn::{Data, DataStruct, DeriveInput, Error, Fields, parse_macro_input};

/// Implements `Lend` for a struct `Name`, and declares `NameLent` and `NameRef`, as which kernels write and read it.
#[proc_macro_derive(Lend)]
pub fn derive_lend(input: proc_macro::TokenStream) -> proc_macro::TokenStream {
    lend(&parse_macro_input!(input)).unwrap_or_else(Error::into_compile_error).into()
}

fn lend(DeriveInput { vis, ident: host, generics, data, .. }: &DeriveInput) -> syn::Result<TokenStream> {
    let Data::Struct(DataStruct { fields: Fields::Named(fields), .. }) = data else {
        return Err(Error::new_spanned(host, "only a struct with named fields can be lent"));
    };
    if let Some(lifetime) = generics.lifetimes().next() {
        return Err(Error::new_spanned(
            lifetime,
            "a lent struct owns its fields; lend it by reference instead",
        ));
    }
    let names: Vec<_> = fields.named.iter().map(|field| &field.ident).collect();
    let types: Vec<_> = fields.named.iter().map(|field| &field.ty).collect();
    let visibilities: Vec<_> = fields.named.iter().map(|field| &field.vis).collect();
    let (read_only, read_only_expand) = (format_ident!("{host}Ref"), format_ident!("{host}RefExpand"));
    let (lent, expand) = (format_ident!("{host}Lent"), format_ident!("{host}LentExpand"));
    let (parameters, arguments, bounds) = generics.split_for_impl();
    let (kiln, cube) = (quote!(kiln_launch::lend), quote!(cubecl::prelude));
    let [doc, read_only_doc] =
        ["writes", "only reads"].map(|how| format!("A [`{host}`] inside a kernel that {how} it."));
    Ok(quote! {
        #[doc = #doc]
        #[derive(#cube::CubeType)]
        #[allow(missing_docs, dead_code)]
        #vis struct #lent #parameters #bounds {
            #(#visibilities #names: <#types as #kiln::Lend>::Device,)*
        }

        #[doc = #read_only_doc]
        #[derive(#cube::CubeType)]
        #[allow(missing_docs, dead_code)]
        #vis struct #read_only #parameters #bounds {
            #(#visibilities #names: <#types as #kiln::Lend>::ReadOnly,)*
        }

        impl #parameters #kiln::Lend for #host #arguments #bounds {
            type Device = #lent #arguments;
            type ReadOnly = #read_only #arguments;

            fn pack<'host>(&'host self, packer: &mut #kiln::Packer<'host>) -> kiln_launch::Result<()> {
                #(packer.field(stringify!(#names), &self.#names)?;)*
                Ok(())
            }

            fn unpack(&mut self, unpacker: &mut #kiln::Unpacker) {
                #(#kiln::Lend::unpack(&mut self.#names, unpacker);)*
            }

            fn expand(expander: &mut #kiln::Expander) -> #expand #arguments {
                #expand { #(#names: <#types as #kiln::Lend>::expand(expander),)* }
            }

            fn read_only(lent: #expand #arguments) -> #read_only_expand #arguments {
                #read_only_expand { #(#names: <#types as #kiln::Lend>::read_only(lent.#names),)* }
            }
        }

        impl #parameters #cube::LaunchArg for #read_only #arguments #bounds {
            type RuntimeArg = #kiln::LentArg<#host #arguments>;
            type CompilationArg = #kiln::Outline;

            fn register(arg: Self::RuntimeArg, launcher: &mut #cube::KernelLauncher) -> #kiln::Outline {
                arg.register(launcher)
            }

            fn expand(outline: &#kiln::Outline, builder: &mut #cube::KernelBuilder) -> #read_only_expand #arguments {
                <#host #arguments as #kiln::Lend>::read_only(outline.expand::<#host #arguments>(builder))
            }
        }

        impl #parameters #cube::LaunchArg for #lent #arguments #bounds {
            type RuntimeArg = #kiln::LentArg<#host #arguments, true>;
            type CompilationArg = #kiln::Outline;

            fn register(arg: Self::RuntimeArg, launcher: &mut #cube::KernelLauncher) -> #kiln::Outline {
                arg.register(launcher)
            }

            fn expand(outline: &#kiln::Outline, builder: &mut #cube::KernelBuilder) -> #expand #arguments {
                outline.expand::<#host #arguments>(builder)
            }
        }
    })
}
